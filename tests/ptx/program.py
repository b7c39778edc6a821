"""An entry, decoded once into steps."""

import functools

from . import accesses, bits, collectives, control, conversions, floats, integers, logic, tensor
from .batch import SPECIAL_REGISTERS
from .errors import Unsupported
from .instruction import HELD_AS, PRED, U32, U64, Instruction, listed, poison
from .parser import Address, parse

FAMILIES = accesses, bits, collectives, control, conversions, floats, integers, logic, tensor
# Where lanes may part, or wait while others overtake them.
JUNCTIONS = {"bra", "ret", "exit", "bar", "barrier", "shfl", "vote", "match", "redux"}
JUNCTIONS |= {"mma", "ldmatrix", "movmatrix"}


class Program:
    def __init__(self, entry):
        self.entry = entry
        self.symbols = {*entry.parameters, *(variable.name for variable in entry.variables)}
        self.slots = _temporaries(entry)
        self.fresh_registers = {}
        self.steps = [self._decode(statement) for statement in entry.statements]
        self.steps.append(lambda batch: batch.retire())

    def place(self, name):
        """The key of a register, and the dtype in which it is held."""
        if name in SPECIAL_REGISTERS:
            return name, U32
        if name in self.symbols:
            return name, U64
        if name not in self.entry.registers:
            raise Unsupported(f"the operand {name}")
        key, held = self.slots.get(name, name), HELD_AS[self.entry.registers[name]]
        self.fresh_registers[key] = poison(held)
        return key, held

    def _decode(self, statement):
        instruction = Instruction(statement, self)
        try:
            step = instruction.decode()
        except Unsupported as error:
            raise Unsupported(f"{self.entry.name}: {error}, in `{statement.text}`") from None
        if statement.guard is None:
            return step
        guard = instruction.reader(statement.guard, PRED)
        if statement.opcode in JUNCTIONS:
            return lambda batch: not batch.divert(guard(batch.registers)) or step(batch)
        return lambda batch: batch.where(guard(batch.registers), step)


@functools.cache
def decoded(ptx, name):
    return Program(parse(ptx, name))


def _names(operands):
    for operand in operands:
        for name in listed(operand.base if isinstance(operand, Address) else operand):
            yield name.lstrip("!")


def _temporaries(entry):
    """Slots for registers that live within one straight run of code.

    No idle lane can need their values, so they are written unmasked and their slots are reused.
    """
    starts, run = set(entry.labels.values()), 0
    first, last, lasting = {}, {}, set()
    for at, statement in enumerate(entry.statements):
        run += at in starts
        operands, guard = statement.operands, statement.guard
        defines = statement.opcode not in JUNCTIONS and operands[:1] and guard is None
        defines = defines and not isinstance(operands[0], Address)
        read = set(_names(operands[1:] if defines else operands + ([guard] if guard else [])))
        for name in (read | set(_names(operands))) & entry.registers.keys():
            if name not in first:
                first[name] = at, run
                if name in read:
                    lasting.add(name)
            if first[name][1] != run or guard or statement.opcode in JUNCTIONS:
                lasting.add(name)
            last[name] = at
        run += statement.opcode in JUNCTIONS
    slots, free_after = {}, []
    for name, (at, _) in first.items():
        if name not in lasting:
            slot = next((i for i, end in enumerate(free_after) if end < at), len(free_after))
            free_after[slot : slot + 1] = [last[name]]
            slots[name] = slot
    return slots
