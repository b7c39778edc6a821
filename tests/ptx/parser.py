"""PTX text to statements, registers and variables."""

import math
import re
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from .errors import Unsupported

NAME = r"[%$\w]+"
VARIABLE = re.compile(
    rf"(\.extern\s+)?\.(global|const|shared|local)\s+(?:\.align\s+(\d+)\s+)?\.[bsuf](\d+)\s+"
    rf"({NAME})(?:\[(\d*)\])?\s*(?:=\s*\{{?([^;}}]*)\}}?)?\s*;"
)
PIECE = re.compile(rf"\s*(?:([{{}}])|({NAME})\s*:(?!:)|\.loc\s[^\n]*|([^;]*);)")


class Address(NamedTuple):
    base: str
    offset: int


class Variable(NamedTuple):
    name: str
    space: str
    alignment: int
    size: int | None  # None for dynamic shared memory
    initial: bytes


class Statement(NamedTuple):
    text: str
    guard: str | None
    opcode: str
    modifiers: list
    operands: list  # names, literals, Addresses, and lists for {a, b} and a|b


@dataclass
class Entry:
    name: str
    parameters: dict  # name -> type
    variables: list
    max_threads: int
    statements: list = field(default_factory=list)
    labels: dict = field(default_factory=dict)
    registers: dict = field(default_factory=dict)  # name -> bits


def literal(text):
    """The bits of an immediate."""
    if text[:2].lower() in ("0f", "0d"):
        return int(text[2:], 16)
    return int(text.rstrip("U"), 0) % 2**64


def parse(ptx, name=None):
    ptx = re.sub(r"//[^\n]*|/\*.*?\*/", "", ptx, flags=re.S)
    heads = re.finditer(rf"\.entry\s+({NAME})\s*\(([^)]*)\)([^{{]*)\{{", ptx)
    heads = [head for head in heads if name in (None, head[1])]
    if len(heads) != 1:
        raise ValueError(f"{len(heads)} entries match the name {name!r}; one must")
    (head,) = heads
    if "[" in head[2]:
        raise Unsupported("array parameters")
    parameters = re.findall(rf"\.param\s+\.(\w+)[^,]*?({NAME})\s*(?:,|$)", head[2].strip())
    bound = re.search(r"\.(?:max|req)ntid([\d\s,]+)", head[3])
    entry = Entry(
        name=head[1],
        parameters={name: kind for kind, name in parameters},
        variables=[_variable(*match.groups()) for match in VARIABLE.finditer(ptx)],
        max_threads=math.prod(map(int, bound[1].split(","))) if bound else 1024,
    )
    _read_body(entry, VARIABLE.sub("", ptx[head.end() :]))
    return entry


def _variable(extern, space, alignment, bits, name, count, values):
    width = int(bits) // 8
    size = None if extern and space == "shared" else width * int(count or 1)
    numbers = [literal(value.strip()) for value in values.split(",")] if values else []
    initial = np.array(numbers, "u8").astype(f"u{width}").tobytes()
    return Variable(name, space, int(alignment or width), size, initial)


def _read_body(entry, body):
    scopes = [{}]  # Inline assembly declares the same names again and again, in braces.
    for piece in PIECE.finditer(body):
        brace, label, text = piece.groups()
        if brace == "{":
            scopes.append(dict(scopes[-1]) if len(scopes) > 1 else {})
        elif brace == "}":
            scopes.pop()
            if not scopes:
                return
        elif label:
            entry.labels[label] = len(entry.statements)
        elif not text or text.startswith(".pragma"):
            continue
        elif text.startswith(".reg"):
            bits, names = re.match(r"\.reg\s*\.(\w+)\s+(.*)", text, re.S).groups()
            for name in _declared(names):
                unique = scopes[-1][name] = f"{name}@{piece.start()}" if scopes[1:] else name
                entry.registers[unique] = width_of(bits)
        else:
            entry.statements.append(_statement(" ".join(text.split()), scopes[-1]))


def width_of(kind):
    """The bits in a PTX type."""
    if kind == "pred":
        return 1
    bits, pair = re.fullmatch(r"[a-z]+(\d+)(x2)?", kind).groups()
    return int(bits) * (2 if pair else 1)


def _declared(names):
    for name, count in re.findall(rf"({NAME})(?:<(\d+)>)?", names):
        yield from (f"{name}{i}" for i in range(int(count))) if count else [name]


def _statement(text, scope):
    def rename(name):
        return "!" + rename(name[1:]) if name[0] == "!" else scope.get(name, name)

    def operand(word):
        if word[0] == "[":
            base, _, offset = word[1:-1].replace(" ", "").partition("+")
            return Address(rename(base), int(offset or "0", 0))
        if word[0] == "{" or "|" in word:
            return [rename(name) for name in re.findall(r"[^{},|\s]+", word)]
        return rename(word)

    guard, operation, rest = re.match(r"(?:@(\S+) )?([\w.:]+)(.*)", text).groups()
    opcode, *modifiers = operation.split(".")
    words = re.findall(r"\{.*?\}|\[.*?\]|[^,\s|]+(?:\s*\|\s*[^,\s]+)?", rest)
    return Statement(text, guard and rename(guard), opcode, modifiers, list(map(operand, words)))
