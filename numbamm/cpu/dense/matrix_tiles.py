"""The general product on AMX: the packed blocks of `packed`, in tiles of 32 by 32 sums."""

import itertools

from ..._integers import ceildiv, round_up
from ..simd import Pointer, Value, constant, isa, loop, minimum, stack, when
from ..simd.matrix_unit import Kind, MatrixUnit
from .arithmetic import Arithmetic
from .packed import Band, Panels, tiles
from .routine import routine
from .sizes import LINE, MATRIX_ROWS
from .tiles import Sums, add_from

_SIDE = 16  # the rows of a register, and the words in each
_QUARTERS = [*itertools.product(range(2), repeat=2)]
_KINDS: dict[str, Kind] = {"i": "int8", "f": "bfloat16"}
_A, _B = 4, 6  # two registers for each, after four of sums


@routine
def multiply_matrices(
    arithmetic: Arithmetic,
    /,
    a: Pointer,
    a_stride: Value,
    b: Pointer,
    panel_stride: Value,
    rows: Value,
    columns: Value,
    depth: Value,
    out: Pointer,
    out_stride: Value,
    fresh: Value,
) -> None:
    """Both operands are in the scratch, with room for whole tiles. Their depth is padded here."""
    assert isa.matrix_unit
    words, kind = arithmetic.words(depth), _KINDS[arithmetic.sum.kind]
    for word in loop(round_up(words, _SIDE), start=words):
        for row in loop(rows):
            (a + row * a_stride).cast(arithmetic.sum)[word] = constant(0, arithmetic.sum)
        for panel in loop(ceildiv(columns, _SIDE)):
            (b + panel * panel_stride + word * LINE).cast(arithmetic.sum).store(arithmetic.zeros())
    spare = stack(arithmetic.sum, _SIDE * _SIDE)

    def add_tile(unit: MatrixUnit, band: Band, panels: Panels, sums: Sums) -> None:
        for register in range(len(_QUARTERS)):
            unit.zero(register)
        for word in loop(words, step=_SIDE):
            for register, (down, across) in enumerate(_QUARTERS):
                if not across:
                    unit.load(_A + down, band.start + a_stride * down * _SIDE + 4 * word, a_stride)
                if not down:
                    unit.load(_B + across, panels.start + panel_stride * across + word * LINE, LINE)
                unit.multiply(register, _A + down, _B + across, kind)
        for register, (down, across) in enumerate(_QUARTERS):
            top, left = down * _SIDE, across * _SIDE
            wanted = minimum(band.rows - top, _SIDE), minimum(panels.columns - left, _SIDE)
            with when(panels.columns > left):
                unit.store(register, spare, LINE)
                add_from(arithmetic, spare, _SIDE, *wanted, sums.at(top, 4 * left))

    operands = Band(a, a_stride, rows, words), Panels(b, panel_stride, columns, words)
    block = *operands, Sums(out, out_stride, fresh != 0)
    with isa.matrix_unit.configured([(_SIDE, LINE)] * 8) as unit:
        for band, panels, sums in tiles(arithmetic, *block, MATRIX_ROWS):
            for left in loop(panels.columns, step=2 * _SIDE):
                add_tile(unit, band, panels.part(left, 2 * _SIDE, _SIDE), sums.at(0, 4 * left))
