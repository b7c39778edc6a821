"""A language model's tensors before they are read: quantizing them, and our own saved form."""

import contextlib
import hashlib
import json
import logging
import math
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from tqdm import tqdm

from .._version import __version__
from ..formats.mapped import release_pages
from ..io.entries import Contents, Entry, Tensor
from ..io.files import printable, quoted, refusal
from ..io.safetensors import read_safetensors
from ..io.safetensors_writer import write_safetensors
from ..io.settings import Settings
from ..ops.quantize import quantize
from .architecture import Architecture
from .layouts import read_layout

KEY, _VERSION, TOKENIZER = "numbamm.moshi", 1, "tokenizer"
_TABLE = re.compile(r"(text_emb|emb\.\d+|depformer_text_emb|depformer_emb\.\d+)\.weight")
_SMALL = re.compile(r"extra_heads\.|condition_provider\.|.*\.low_rank\.")
_TABLE_FORMAT = "q8_0"  # a step reads one row of a table, so fewer bits would buy no speed
_log = logging.getLogger("numbamm")


@dataclass(frozen=True)
class StoredModel:
    """Tensors by the names of `layouts`. None is made, or kept, until it is asked for."""

    path: Path
    architecture: Architecture
    entries: dict[str, Entry]
    read_tokenizer: Callable[[], bytes]
    hint: str = ""  # for tensors that don't fit
    shards: Sequence[Path] = ()  # the files that `path` stands for, if there are several

    def quantized(self, format: str) -> "StoredModel":
        entries = dict(self.entries)
        for name, entry in entries.items():
            wanted = _TABLE_FORMAT if _TABLE.fullmatch(name) else format
            is_done = entry.format == wanted or (_TABLE.fullmatch(name) and entry.dtype is None)
            if len(entry.shape) == 2 and not is_done and not _SMALL.match(name):
                entries[name] = Entry(partial(_quantize, name, entry, wanted), wanted, entry.shape)
        return replace(self, entries=entries)

    def cached(self, folder: Path, format: str) -> "StoredModel":
        """The same model, read from a file in `folder` that is made unless it is up to date."""
        name = hashlib.sha256(os.fsencode(self.path.resolve())).hexdigest()[:16]
        file = folder / f"moshi-{name}-{format}.safetensors"
        states = [part.stat() for part in (self.path, *self.shards)]
        stamps = [(state.st_size, state.st_mtime_ns) for state in states]
        origin = json.dumps([__version__, stamps, self.architecture.config.values])
        with contextlib.suppress(OSError, ValueError):
            return self._read_back(file, origin)
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)  # the weights may be private
            self._write(file, self.entries, {"origin": origin})
        except OSError as error:
            _log.warning("the quantized model can't be kept for next time: %s", printable(error))
            return self
        return self._read_back(file, origin)

    def save(self, path: Path) -> None:
        entries = dict(self.entries)
        with contextlib.suppress(FileNotFoundError):
            entries[TOKENIZER] = Entry.of(np.frombuffer(self.read_tokenizer(), np.uint8))
        self._write(path, entries, {})

    def _write(self, path: Path, entries: dict[str, Entry], metadata: dict[str, str]) -> None:
        def make(entry: Entry) -> Tensor:
            release_pages()
            tensor = entry()
            progress.update(tensor.size)
            return tensor

        streamed = {name: replace(e, make=partial(make, e)) for name, e in entries.items()}
        header = json.dumps({"version": _VERSION, "config": self.architecture.config.values})
        total = sum(math.prod(entry.shape) for entry in entries.values())
        style = {"unit": " weights", "unit_scale": True, "leave": False, "delay": 2}
        with tqdm(total=total, disable=None, **style) as progress:  # only on a terminal
            write_safetensors(path, streamed, {KEY: header, **metadata})

    def _read_back(self, file: Path, origin: str) -> "StoredModel":
        contents = read_safetensors(file)
        if contents.metadata.get("origin") != origin:
            raise refusal(file, "it was made from other weights")
        return replace(self, entries=read_layout(contents, self.architecture))


def saved_config(saved: Contents) -> Settings:
    return Settings.versioned(saved.path, KEY, saved.metadata[KEY], _VERSION).section("config")


def _quantize(name: str, entry: Entry, format: str) -> Tensor:
    try:
        return quantize(np.asarray(entry()), format)
    except ValueError as error:
        raise ValueError(f"MoshiLm.load: {quoted(name)}: {error}") from None
