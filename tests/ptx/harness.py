"""Runs a few lines of PTX, for the interpreter's own tests."""

import numpy as np

from . import Machine

FRAME = """
.extern .shared .align 16 .b8 tile[];
{module}
.visible .entry snippet(.param .u64 address)
{{
.reg .pred p<4>; .reg .b16 h<16>; .reg .b32 r<16>, t, block, cell; .reg .b64 d<16>, base, mine;
ld.param.u64 base, [address];
mov.u32 t, %tid.x;
mov.u32 block, %ctaid.x;
mad.lo.u32 r0, block, %ntid.x, t;
mad.wide.u32 mine, r0, {pitch}, base;
mov.u32 cell, tile;
mad.lo.u32 cell, t, {pitch}, cell;
{body}
}}
"""


def run(body, data=None, grid=1, block=64, shared=1024, module=""):
    """`mine` is the address of a thread's row of `data`, and `cell` of its row in shared memory."""
    data = np.arange(grid * block, dtype=np.uint32) if data is None else data
    machine = Machine()
    address = machine.allocate(data.nbytes)
    machine.write(address, data)
    text = FRAME.format(body=body, pitch=data.strides[0], module=module)
    machine.load(text).launch(grid, block, shared, [address])
    return machine.read(address, data.nbytes).view(data.dtype).reshape(data.shape)


def evaluate(text, results, *operands):
    """Run `text`, whose {0}, {1}... are registers: those of the `results` dtypes, then operands."""
    dtypes = [*map(np.dtype, results), *(operand.dtype for operand in operands)]
    table = np.zeros((len(operands[0]), len(dtypes)), np.uint64)
    for column, operand in enumerate(operands, len(results)):
        table[:, column] = operand.view(f"u{operand.itemsize}")
    names = [f"{'hrd'[d.itemsize // 4]}{i}" for i, d in enumerate(dtypes)]
    places = [(8 * d.itemsize, names[i], 8 * i) for i, d in enumerate(dtypes)]
    loads = "".join(f"ld.global.b{bits} {name}, [mine+{at}];" for bits, name, at in places)
    stores = "".join(f"st.global.b{bits} [mine+{at}], {name};" for bits, name, at in places)
    table = run(f"{loads}{text.format(*names)};{stores}", table, len(table) // 32, 32)
    return [
        table[:, i].astype(f"u{d.itemsize}").view(d) for i, d in enumerate(dtypes[: len(results)])
    ]
