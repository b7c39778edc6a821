"""qmatmul beside ggml at Moshi 7B's other shapes, with 1, 8 and 256 rows."""

from .qmatmul import MAIN_FORMATS, compare
from .timing import print_table

# (N, K): the attention and gating matrices, the text head, and then the depformer's.
SHAPES = (
    (12288, 4096),
    (22528, 4096),
    (4096, 11264),
    (32000, 4096),
    (3072, 1024),
    (1024, 1024),
    (5632, 1024),
    (1024, 2816),
)


def _cell(name: str, shape: tuple[int, int]) -> str:
    return " / ".join(f"{t['ggml'] / t['ours']:.2f}" for t in compare(name, shape, (1, 8, 256)))


def report() -> None:
    lines = (
        [f"{shape[0]} x {shape[1]}", *(_cell(name, shape) for name in MAIN_FORMATS)]
        for shape in SHAPES
    )
    print_table(["N x K", *MAIN_FORMATS], lines)
