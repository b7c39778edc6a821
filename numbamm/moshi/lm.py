"""`MoshiLm`."""

import functools
import os
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from .._checks import check_type, flag
from ..codegen import cache as compile_cache
from ..device.protocol import Device
from ..io.files import as_path, quoted
from ..io.folder import Folder, Source
from ..io.loading import open_source
from ..io.reader import TensorReader
from ..nn.loader import Loader
from ..nn.programs import Programs
from ..ops.arguments import as_indices
from ..ops.gpu import Gpu, device_of
from ..ops.quantize import choose_layout
from .batch import Batch
from .mimi import Mimi
from .mimi.source import has_mimi
from .opening import open_model
from .stored import StoredModel
from .tokenizer import Tokenizer
from .weights import Weights


class MoshiLm:
    """The weights of a Moshi, Hibiki or Kyutai STT language model. Get one from `MoshiLm.load`.

    It never changes, so any number of `MoshiGenState`s, on any threads, can share it.

    Examples
    --------
    >>> from numbamm.moshi import MoshiLm
    >>> MoshiLm.load(tiny_moshi)  # or "kyutai/moshiko-pytorch-bf16"
    <MoshiLm: moshi, 2 layers of 64, 4 audio streams of which it speaks 2>
    """

    __module__ = "numbamm.moshi"
    _stored: StoredModel
    _weights: Weights
    _batches: Programs[Batch]
    _source: Source

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("get a MoshiLm from MoshiLm.load")

    @classmethod
    def load(
        cls,
        folder_file_or_hub_id: str | os.PathLike[str],
        quantize: str | None = None,
        gpu: Gpu | None = None,
        *,
        exact: bool = False,
        cache: bool | str | os.PathLike[str] = True,
        filename: str | None = None,
        revision: str | None = None,
    ) -> "MoshiLm":
        """Load a model in one of Kyutai's PyTorch, candle or MLX layouts, or one that was saved.

        Parameters
        ----------
        folder_file_or_hub_id : str or path
            It needs only the weights and config.json. With no config, it is taken for Moshi 7B.
        quantize : str, optional
            A format such as "q4_k" for the matrices. Dense embeddings become q8_0.
        gpu : Gpu, optional
            Where the model runs.
        exact : bool
            As in `qmatmul`: don't round activations that meet quantized weights.
        cache : bool, str or path
            Whether to keep what `quantize` makes for next time, or a folder for it. The default
            is "models" in the compile cache's folder.
        filename, revision : str, optional
            As in `numbamm.load`.

        Raises
        ------
        FormatError
            The files are damaged, or the config asks for something that is not supported.
        """
        call = "MoshiLm.load"
        exact = flag(call, "exact", exact)
        if not isinstance(cache, bool | str | os.PathLike):
            raise TypeError(f"{call}: cache must be a bool or a path, got {type(cache).__name__}")
        layout = None if quantize is None else choose_layout(quantize)
        device = device_of(call, gpu)
        source, name = open_source(call, folder_file_or_hub_id, filename, revision)
        if isinstance(source, Folder):  # the tokenizer and the codec may be read after a `chdir`
            source.root = source.root.absolute()
        stored = open_model(source, name)
        if layout:
            original, stored = stored, stored.quantized(layout.name)
            if stored.entries != original.entries and (folder := _cache_folder(cache)):
                stored = stored.cached(folder, layout.name)
        lm = cls._of(stored, device, exact)
        lm._source = source
        return lm

    @classmethod
    def _of(cls, stored: StoredModel, device: Device, exact: bool) -> "MoshiLm":
        lm = object.__new__(cls)
        reader = TensorReader(stored.path, stored.entries, stored.hint)
        lm._stored = stored
        lm._weights = Weights(stored.architecture, reader, Loader(device, exact))
        lm._batches = Programs(functools.partial(Batch, stored.architecture, lm._weights), most=16)
        return lm

    @property
    def model_type(self) -> str:
        """One of "moshi", "hibiki" and "stt"."""
        return self._stored.architecture.model_type

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the weights, the config and any tokenizer to one safetensors file, atomically."""
        target = as_path("MoshiLm.save", path)
        if target.suffix.lower() != ".safetensors":
            raise ValueError(f"MoshiLm.save: the name must end in .safetensors, got {quoted(path)}")
        self._stored.save(target)

    def decode_text(self, tokens: ArrayLike) -> str:
        """The text of some tokens, without padding. Each word brings the space before it.

        The tokenizer is loaded on first use.
        """
        start = self._stored.architecture.text_start
        ids = as_indices("decode_text", "tokens", tokens, start + 1)
        return b"".join(map(self._spelling, ids.ravel().tolist())).decode(errors="replace")

    def encode_text(self, text: str) -> list[int]:
        """The tokens of some text, to force one at a time."""
        check_type("encode_text", "text", text, str)
        return self._tokenizer.encode(text)

    def __repr__(self) -> str:
        model = self._stored.architecture
        return (
            f"<MoshiLm: {model.model_type}, {model.shape.layers} layers of {model.shape.width},"
            f" {model.streams} audio streams of which it speaks {model.slices}>"
        )

    def __deepcopy__(self, memo: Any) -> "MoshiLm":
        return self

    def _codec(self, call: str, given: Mimi | None) -> Mimi:
        """The codec that was given, or else the model's own, if it suits the model."""
        model, mimi = self._stored.architecture, self._own_codec if given is None else given
        check_type(call, "mimi", mimi, Mimi)
        if mimi.codebook_size != model.audio_pad or mimi.codebooks < model.codebooks:
            raise ValueError(
                f"{call}: the codec has {mimi.codebooks} codebooks of {mimi.codebook_size} codes,"
                f" and the model needs {model.codebooks} of {model.audio_pad}"
            )
        return mimi

    @functools.cached_property
    def _own_codec(self) -> Mimi:
        codebooks = self._stored.architecture.codebooks
        if has_mimi(self._source):
            return Mimi._read(self._source, None, codebooks)
        return Mimi.load("kyutai/mimi", codebooks)

    def _spelling(self, token: int) -> bytes:
        model = self._stored.architecture
        is_silent = token in (model.text_pad, model.text_eop, model.text_start)
        return b"" if is_silent else self._tokenizer.spelling(token)

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(self._stored.read_tokenizer())


def _cache_folder(cache: bool | str | os.PathLike[str]) -> Path | None:
    if not isinstance(cache, bool):
        return Path(os.path.expanduser(cache))
    home = compile_cache.folder() if cache else None
    return home / "models" if home else None
