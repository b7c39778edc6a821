"""What a decoder works with: an instruction's modifiers, and readers and writers of its operands.

A decoder takes an `Instruction` and returns a step, a function of the `Batch`. A register is an
unsigned array with an element for each lane, or a single one if all agree. It is replaced and
never changed in place.
"""

import ml_dtypes
import numpy as np

from .errors import Unsupported
from .parser import literal

TYPES = {
    "pred": np.dtype(bool),
    **{f"{k}{8 * n}": np.dtype(f"{c}{n}") for k, c in ("bu", "uu", "si") for n in (1, 2, 4, 8)},
    **{f"f{8 * n}": np.dtype(f"f{n}") for n in (2, 4, 8)},
    "bf16": np.dtype(ml_dtypes.bfloat16),
    **dict.fromkeys(("f16x2", "bf16x2", "tf32"), np.dtype("u4")),
}
PRED, U16, U32, S32, U64, S64 = (TYPES[t] for t in ("pred", "u16", "u32", "s32", "u64", "s64"))
HELD_AS = {1: PRED, **{bits: TYPES[f"u{bits}"] for bits in (8, 16, 32, 64)}}
DECODERS = {}


def decodes(*opcodes, types=None):
    """Register a decoder of these opcodes, or only of their forms whose last type is in `types`."""

    def register(decoder):
        for opcode in opcodes:
            DECODERS.setdefault(opcode, []).append((types, decoder))
        return decoder

    return register


def unsigned(dtype):
    return HELD_AS[8 * dtype.itemsize]


def poison(dtype, shape=1):
    return ~np.zeros(shape, dtype)


class Instruction:
    def __init__(self, statement, program):
        self.opcode, self.operands = statement.opcode, statement.operands
        self.modifiers = list(statement.modifiers)
        self.program = program

    def decode(self):
        kind = next((m for m in reversed(self.modifiers) if m in TYPES), None)
        for types, decoder in DECODERS.get(self.opcode, ()):
            if types is None or kind in types:
                step = decoder(self)
                if self.modifiers:
                    raise Unsupported(f"the modifier .{self.modifiers[0]}")
                return step
        raise Unsupported(f"the opcode {self.opcode}")

    def take(self, *choices):
        """Remove and return the first modifier that is among the choices, if any."""
        for modifier in self.modifiers:
            if modifier in choices:
                self.modifiers.remove(modifier)
                return modifier
        return None

    def need(self, *choices):
        modifier = self.take(*choices)
        if modifier is None:
            raise Unsupported(f"a form with none of {choices}")
        return modifier

    def dtype(self):
        return TYPES[self.need(*TYPES)]

    def reader(self, operand, dtype):
        """A function from the registers to this operand's value."""
        if operand[0] == "!":
            read = self.reader(operand[1:], dtype)
            return lambda registers: ~read(registers)
        bits = PRED if dtype == PRED else unsigned(dtype)
        if operand[0] in "-0123456789":
            value = np.array([literal(operand)], U64).astype(bits).view(dtype)
            return lambda registers: value
        key, held = self.program.place(operand)
        if held == dtype:
            return lambda registers: registers[key]
        if held == bits:
            return lambda registers: registers[key].view(dtype)
        if held.itemsize < bits.itemsize:
            raise Unsupported(f"{operand}, which is narrower than the instruction")
        return lambda registers: registers[key].astype(bits).view(dtype)

    def writer(self, operand):
        """A function that gives a value to the active lanes. A list takes a value for each name."""
        if isinstance(operand, list):
            writers = [self.writer(name) for name in operand]

            def write_each(batch, values):
                for write, value in zip(writers, values, strict=True):
                    write(batch, value)

            return write_each
        if operand == "_":
            return lambda batch, value: None
        key, held = self.program.place(operand)
        temporary = key != operand

        def write(batch, value):
            if value.dtype is not held:
                value = _as_held(value, held)
            if not (temporary or batch.alone):
                value = np.where(batch.mask, value, batch.registers[key])
            batch.registers[key] = value

        return write

    def compute(self, function, *dtypes):
        """The step `operands[0] = function(*operands[1:])`. The last dtype repeats as needed."""
        target, *sources = self.operands
        sources = [name for source in sources for name in listed(source)]
        dtypes += dtypes[-1:] * len(sources)
        write, readers = self.writer(target), list(map(self.reader, sources, dtypes))
        if len(readers) == 2:  # by far the commonest
            a, b = readers
            return lambda batch: write(batch, function(a(batch.registers), b(batch.registers)))
        return lambda batch: write(batch, function(*[read(batch.registers) for read in readers]))


def _as_held(value, held):
    if value.itemsize == held.itemsize:
        return value.view(held)
    return (value if value.dtype.kind in "iu" else value.view(unsigned(value.dtype))).astype(held)


def listed(operand):
    return operand if isinstance(operand, list) else [operand]
