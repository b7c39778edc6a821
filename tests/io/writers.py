"""Test files: sound ones from the formats' own writers, and damaged ones byte by byte."""

import json
import os
import struct
import tracemalloc

import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file

import numbamm as nmm

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX files")

# The id, weights and bytes of each type's block. Where `gguf` 0.19 is behind, they are ggml's.
GGML_TYPES = {kind.name.lower(): (kind, *sizes) for kind, sizes in gguf.GGML_QUANT_SIZES.items()}
GGML_TYPES |= {"q8_1": (9, 32, 36), "q2_0": (42, 64, 18)}
GGUF_FORMATS = [name for name, format in nmm.FORMATS.items() if format.in_gguf]


def write_gguf(path, tensors, prepare=lambda writer: None, **options):
    """A tensor is an array, or a pair of raw bytes and their GGUF type, or its name."""
    writer = gguf.GGUFWriter(path, "test", **options)
    prepare(writer)
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        shape = None
        if isinstance(kind, str):  # given int8, the writer takes the shape on trust
            kind, size, block_bytes = GGML_TYPES[kind]
            shape = (*data.shape[:-1], data.shape[-1] // block_bytes * size)
            data = data.view(np.int8)
        writer.add_tensor(name, data, shape, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_shards(folder, stem="model"):
    """Two shards and their index. Returns the index's path and the tensors."""
    tensors = {"a": np.arange(4.0), "b": np.arange(6, dtype=np.int8)}
    homes = {name: f"{stem}-0000{i}-of-00002.safetensors" for i, name in enumerate(tensors, 1)}
    folder.mkdir(parents=True, exist_ok=True)
    for name, file in homes.items():
        save_file({name: tensors[name]}, folder / file, {"format": "pt"})
    index = folder / f"{stem}.safetensors.index.json"
    index.write_text(json.dumps({"metadata": {"total_size": 38}, "weight_map": homes}, indent=2))
    return index, tensors


def string(text):
    return struct.pack("<Q", len(text)) + text


def key(name, kind, payload):
    return string(name) + struct.pack("<I", kind) + payload


def info(name, dims, kind=0, offset=0):
    return string(name) + struct.pack(f"<I{len(dims)}QIQ", len(dims), *dims, kind, offset)


def raw_gguf(keys=(), infos=(), data=b"", version=3):
    header = b"GGUF" + struct.pack("<IQQ", version, len(infos), len(keys))
    header += b"".join([*keys, *infos])
    return header + bytes(-len(header) % 32) + data


def raw_safetensors(header, data=b""):
    return string(json.dumps(header).encode()) + data


def assert_holds(tensors, expected):
    assert sorted(tensors) == sorted(expected)
    for name, array in expected.items():
        np.testing.assert_array_equal(tensors[name], array, strict=True)


def assert_refused(path, match=None):
    """`load` raises FormatError, in one short line of plain text and with little memory."""
    tracemalloc.start()
    try:
        with pytest.raises(nmm.FormatError, match=match) as caught:
            nmm.load(path)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()
    message = str(caught.value)
    assert message.startswith("load: ")
    assert message.isprintable()
    assert len(message) < 1500


def fuzz(path, rng, rounds, header_bytes):
    """Damage a file's header at random. It must load, or raise FormatError and nothing else."""
    sound, refused = path.read_bytes(), 0
    extremes = [struct.pack("<Q", n) for n in (0, 1, 9, 2**31, 2**32, 2**60, 2**63, 2**64 - 1)]
    for _ in range(rounds):
        data = bytearray(sound)
        for _ in range(rng.integers(1, 4)):
            at = rng.integers(header_bytes)
            patch = [rng.bytes(1), bytes([rng.integers(14)]), extremes[rng.integers(8)], b"7", b""]
            chosen = patch[rng.integers(len(patch))]
            data[at : at + max(1, len(chosen))] = chosen
        path.unlink()
        path.write_bytes(data)
        try:
            assert all(tensor.nbytes <= len(data) for tensor in nmm.load(path).values())
        except nmm.FormatError as error:
            refused += 1
            message = str(error)
        else:
            continue
        assert message.isprintable()
    assert 0 < refused < rounds
