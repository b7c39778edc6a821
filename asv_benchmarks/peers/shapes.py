"""qmatmul beside ggml at models' shapes, with 1, 8 and 512 rows."""

import numbamm as nmm

from .qmatmul import MAIN_FORMATS, compare
from .timing import print_table

# (N, K): from SmolLM2-360M, from Moshi's depformer, and from Llama 3 8B.
SHAPES = (960, 960), (2560, 960), (960, 2560), (1024, 1024), (14336, 4096), (4096, 14336)


def _cell(name: str, shape: tuple[int, int]) -> str:
    if shape[1] % nmm.FORMATS[name].block_size:  # ggml takes only whole blocks
        return ""
    return " / ".join(f"{t['ggml'] / t['ours']:.1f}" for t in compare(name, shape, (1, 8, 512)))


def report() -> None:
    lines = (
        [f"{shape[0]} x {shape[1]}", *(_cell(name, shape) for name in MAIN_FORMATS)]
        for shape in SHAPES
    )
    print_table(["N x K", *MAIN_FORMATS], lines)
