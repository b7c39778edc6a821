"""GGUF files of real models' shapes, with random weights."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

import numbamm as nmm
from numbamm.io.entries import Entry
from numbamm.llm.conversion.recipe import KEEP, Recipe
from numbamm.llm.description import Description, Rope
from numbamm.llm.families import FAMILIES
from numbamm.llm.metadata import metadata_of
from numbamm.llm.tensors import HEAD, expected_shapes

# vocabulary, width, heads, key and value heads, head size, MLP width; layers; whether it is tied
SHAPES = {
    "smollm2-360m": ((49152, 960, 15, 5, 64, 2560), 32, True),
    "llama3-8b-4-layers": ((128256, 4096, 32, 8, 128, 14336), 4, False),
}
_DISTINCT_ROWS = 512  # the others repeat these, which saves quantizing and changes no timing


def write_random_model(
    path: Path, shape: str, mixture: str, tokenizer: Mapping[str, Any] | None = None
) -> None:
    """`tokenizer` is GGUF's keys for one."""
    sizes, layers, is_tied = SHAPES[shape]
    rope, rng = Rope(500_000.0), np.random.default_rng(0)
    model = Description(
        FAMILIES[0], *sizes, 8192, 1e-5, sizes[4] ** -0.5, rope, (None,) * layers, rope
    )
    shapes = {
        name: size
        for name, size in expected_shapes(model).items()
        if name.endswith(".weight") and not (is_tied and name == HEAD)
    }
    metadata = metadata_of(model) | dict(tokenizer or {"tokenizer.ggml.model": "none"})
    entries = {
        name: Entry.of(np.broadcast_to(np.float32(1), size)) for name, size in shapes.items()
    }
    recipe = Recipe(mixture, None, (), {}, to_gguf=True)
    tensors: dict[str, Any] = {}
    for name, (format, _) in recipe.choose(entries, metadata, has_importance=False).items():
        if format == KEEP:
            tensors[name] = entries[name]()
            continue
        rows, columns = shapes[name]
        distinct = rng.standard_normal((_DISTINCT_ROWS, columns), np.float32) * columns**-0.5
        tensors[name] = nmm.quantize(distinct, format)[rng.integers(_DISTINCT_ROWS, size=rows)]
    written = {name: Entry.of(tensor) for name, tensor in tensors.items()}
    nmm.save(path, tensors, metadata=recipe.gguf_metadata(metadata, written))
