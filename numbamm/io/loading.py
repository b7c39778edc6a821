"""`load`: from a path or a hub id to the reader of its container."""

import os
import re
from pathlib import Path

from .checkpoint import Checkpoint
from .choice import SUFFIXES, choose
from .dialects import join_layers, llama_cpp, rules_for
from .entries import Contents
from .files import quoted, refusal
from .folder import Folder, Source, stays_inside
from .gguf import read_gguf
from .gguf_header import MAGIC
from .safetensors import read_safetensors
from .shards import read_index

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_FILE_SUFFIXES = (*SUFFIXES, ".json", ".bin", ".pt", ".pth")
_PICKLE = "this looks like a PyTorch pickle, which is never opened; convert it to safetensors"
_MISTAKEN_FILES = {
    b"version https://git-lfs": "this is a Git LFS pointer, not the weights; run `git lfs pull`",
    b"PK\x03\x04": _PICKLE,
    b"\x80\x02\x8a\x0a": _PICKLE,
}


def load(
    path_or_hub_id: str | os.PathLike[str],
    *,
    filename: str | None = None,
    revision: str | None = None,
    stored: bool = False,
) -> Checkpoint:
    """Open a safetensors or GGUF model. The files are memory-mapped, and only headers are read.

    A layer quantized by GPTQ, AWQ, bitsandbytes, HQQ, MLX, ModelOpt or compressed-tensors, or in
    FP8 or MXFP4, appears as one `QuantizedArray` of shape (N, K) under `<layer>.weight`.

    Parameters
    ----------
    path_or_hub_id : str or path
        A file, a folder, or a Hugging Face id such as "HuggingFaceTB/SmolLM2-135M-Instruct".
        A safetensors index, or any part of a split GGUF file, opens the whole model.
    filename : str, optional
        Which model of a folder or a repository: a name, or a pattern such as "*q4_k_m*".
    revision : str, optional
        A branch, tag or commit on the hub. With it, the first argument is always a hub id.
    stored : bool, optional
        Give a layer's codes and scales as the tensors that they are stored in, and read no config.

    Returns
    -------
    Mapping of str to ndarray or QuantizedArray
        It and its arrays are read-only. Its `metadata` is a mapping too.

    Raises
    ------
    FormatError
        A file is damaged or unsupported. A tensor of an unsupported type, or a quantized layer
        that is damaged or not fully understood, raises this only when it is looked up.
    FileNotFoundError
        The model, or one of its shards, does not exist.
    ConnectionError
        The hub can't be reached, and its local cache lacks the model.

    Examples
    --------
    >>> import numpy as np, numbamm as nmm, safetensors.numpy, tempfile
    >>> with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
    ...     path = f"{folder}/tiny.safetensors"
    ...     safetensors.numpy.save_file({"w": np.arange(3.0)}, path, {"step": "7"})
    ...     tensors = nmm.load(path)
    >>> tensors["w"], tensors.metadata["step"]
    (array([0., 1., 2.]), '7')
    """
    source, name = locate(path_or_hub_id, filename, revision)
    if not stored:
        return read_model(source, name)
    _, tensors, metadata, verbatim = read_stored(source, name)
    return Checkpoint(tensors, metadata, pieces=frozenset(tensors) - verbatim)


def locate(
    where: str | os.PathLike[str], filename: str | None, revision: str | None
) -> tuple[Source, str]:
    """Where a model's files are, and which to open first."""
    source, name = open_source("load", where, filename, revision)
    return source, name or choose(source, None)


def open_source(
    call: str, where: str | os.PathLike[str], filename: str | None, revision: str | None
) -> tuple[Source, str | None]:
    """Where a model's files are and, if the arguments choose one, the name of its weights."""
    if not isinstance(where, str | os.PathLike):
        raise TypeError(f"{call}: expected a path or a hub id, got {type(where).__name__}")
    for keyword, value in ("filename", filename), ("revision", revision):
        if not isinstance(value, str | None):
            raise TypeError(f"{call}: {keyword} must be a str or None, got {type(value).__name__}")
    source, name = _source_of(where, revision)
    if name is not None and filename is not None:
        given = quoted(os.fsdecode(where))
        raise ValueError(f"{call}: filename is for a folder or a hub id, got the file {given}")
    return source, name if filename is None else choose(source, filename)


def _source_of(where: str | os.PathLike[str], revision: str | None) -> tuple[Source, str | None]:
    """Where a model's files are and, if `where` is one of them, its name."""
    text = os.fsdecode(where)
    path = os.path.expanduser(text)
    could_be_id = isinstance(where, str) and _HUB_ID.fullmatch(text)
    if revision is not None and not could_be_id:
        raise ValueError(f"load: revision is for a hub id, 'owner/name', got {quoted(text)}")
    if revision is not None and not stays_inside(revision):
        raise ValueError(f"load: revision must be a branch, tag or commit, got {quoted(revision)}")
    if revision is not None or (could_be_id and not _is_meant_as_path(text)):
        from .hub import open_repository

        return open_repository(text, revision), None
    if os.path.isdir(path):
        return Folder(Path(path)), None
    if not os.path.exists(path):
        hint = "; if it is a hub id, add revision='main'" if could_be_id else ""
        raise FileNotFoundError(f"load: there is no file or folder {quoted(text)}{hint}")
    file = Path(path)
    if not os.path.isfile(path):
        raise refusal(file, "only a regular file can be mapped, not a pipe or a device")
    return Folder(file.parent), file.name


def _is_meant_as_path(text: str) -> bool:
    """A typo in "models/llama" must not go to the hub, let alone fetch a stranger's model."""
    return os.path.isdir(os.path.dirname(text)) or text.lower().endswith(_FILE_SUFFIXES)


def read_model(source: Source, name: str) -> Checkpoint:
    """The tensors of the file `name`, with each quantized layer in the place of its pieces."""
    # The config comes first, so that a dialect that we refuse is never downloaded.
    rules, has_config = ([], False) if name.lower().endswith(".gguf") else rules_for(source, name)
    stored = read_stored(source, name)
    if _is_gguf(name, stored.path):
        return join_layers(llama_cpp.apply_scales(stored), [])
    if llama_cpp.came_from_gguf(stored):
        stored = llama_cpp.apply_scales(stored)
    return join_layers(stored, rules, has_config)


def read_stored(source: Source, name: str) -> Contents:
    """The tensors of the file `name`, with no maker's dialect applied."""
    path = source.fetch(name)
    with path.open("rb") as file:
        start = file.read(32)
    for signature, problem in _MISTAKEN_FILES.items():
        # A safetensors file starts with a length, which may look like anything, and then a brace.
        if start.startswith(signature) and start[8:9] != b"{":
            raise refusal(path, problem)
    if _is_gguf(name, path):
        return read_gguf(source, name, path)
    is_index = name.lower().endswith(".json")
    return read_index(source, name, path) if is_index else read_safetensors(path)


def _is_gguf(name: str, path: Path) -> bool:
    if name.lower().endswith(".gguf"):
        return True
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC
