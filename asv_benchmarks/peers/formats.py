"""qmatmul beside ggml in every other GGUF format that ggml can multiply by."""

import numbamm as nmm

from .qmatmul import MAIN_FORMATS, print_formats

_NO_GGML_KERNEL = "q8_1", "q8_k"  # there they hold only activations
OTHER_FORMATS = [
    name
    for name, format in nmm.FORMATS.items()
    if format.in_gguf and name not in MAIN_FORMATS + _NO_GGML_KERNEL
]


def report() -> None:
    print_formats(OTHER_FORMATS, (1, 8, 256))
