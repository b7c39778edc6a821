"""What llama.cpp makes of a GGUF file's tensors, beyond their types."""

from pathlib import Path

from ..checkpoint import Contents
from ..files import printable, refusal
from .joining import WAY_OUT, join_layers


def read_layers(path: Path, stored: Contents) -> Contents:
    for key in stored.metadata:
        if key.startswith("prism.hadamard."):
            problem = f"{printable(key)} is set, and numbamm doesn't read rotated weights"
            raise refusal(path, f"{problem}; {WAY_OUT}")
    return join_layers(path, stored, [])
