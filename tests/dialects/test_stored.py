"""The families' blocks are stored formats: they follow docs/checkpoints.md, for ever."""

import itertools
import json
import pickle

import ml_dtypes
import numpy as np
import pytest

import numbamm as nmm
from numbamm.formats.families import FAMILIES, FP4_LEVELS, NF4_LEVELS, variant
from numbamm.formats.streams import read_stream
from numbamm.ops.stored import put_together, take_apart

from .makers import FIXTURES, decode, layer_of


def specified_block(name, rng, bits=4, span=128, scale="float32", symmetric=None, straddles=False):
    """One block's bytes and weights, by the words of the docs."""
    bits, size = 8 if name == "fp8" else bits, max(span, 32)
    codes = rng.integers(1 << bits, size=size).astype(np.uint8)
    numbers = [rng.uniform(-2, 2, size // span).astype(scale) for _ in range(2)]
    d, other = (values.astype(np.float64).repeat(span) for values in numbers)
    if name in ("nf4", "fp4"):
        split = rng.integers(size + 1, size=1).astype(np.uint8) if straddles else size
        head = [*numbers, split] if straddles else numbers[:1]
        levels = np.array(NF4_LEVELS if name == "nf4" else FP4_LEVELS)
        weights = np.where(np.arange(size) < split, d, other) * levels[codes]
    elif name == "fp8":
        head, weights = numbers[:1], d * codes.view(ml_dtypes.float8_e4m3fn).astype(float)
    elif name == "nvfp4_scaled":
        scales = rng.uniform(0, 2, 8).astype(ml_dtypes.float8_e4m3fn)
        values = codes.view(ml_dtypes.float4_e2m1fn).astype(float)
        head, weights = [numbers[0], scales], d * scales.astype(float).repeat(16) * values
    elif name in ("affine", "hqq"):
        head, weights = numbers, d * codes + other if name == "affine" else d * (codes - other)
    elif symmetric:
        head, weights = numbers[:1], d * (codes - 2.0 ** (bits - 1))
    else:
        zeros = rng.integers(1 << bits, size=size // span).astype(np.uint8)
        head, weights = [numbers[0], zeros], d * (codes - zeros.astype(float).repeat(span))
    data, first = b"".join(part.tobytes() for part in head), 0
    for width in (width for width in (8, 4, 2, 1) if bits & width):
        plane = bytearray(size * width // 8)
        for column, code in enumerate(codes.tolist()):
            word, place = divmod(column, 32 // width)
            plane[4 * word + place % 4] |= (code >> first) % (1 << width) << place // 4 * width
        data, first = data + plane, first + width
    return np.frombuffer(data, np.uint8), weights


@pytest.mark.parametrize("name", FAMILIES)
def test_every_variant_is_as_documented_and_round_trips(name, rng):
    choices = FAMILIES[name].choices
    for values in itertools.product(*choices.values()):
        parameters = dict(zip(choices, values, strict=True))
        blocks, weights = specified_block(name, rng, **parameters)
        description = {"format": name, "shape": [1, len(weights)], "variant": parameters}
        description |= {"group_size": 256, "blocks_version": 1}
        q = put_together(description, {"blocks": blocks[None]})
        np.testing.assert_allclose(decode(q)[0], weights, atol=3e-7 * np.nanmax(abs(weights)))
        again, parts = take_apart(q)
        assert json.loads(json.dumps(again)) == description
        np.testing.assert_array_equal(parts["blocks"][0], blocks)
        assert q._storage.layout is variant(name, **parameters)


def test_the_sample_of_version_1_still_opens():
    """It has the first row of each fixture's layers, and the maker's values for it."""
    sample = pickle.loads((FIXTURES / "blocks-v1.pickle").read_bytes())
    assert {q.format for q, _ in sample.values()} >= FAMILIES.keys()
    for name, (q, weights) in sample.items():
        tolerance = 2.0**-8 if name.startswith("compressed-nvfp4") else 2e-7
        np.testing.assert_allclose(decode(q), weights, atol=tolerance * abs(weights).max())


@pytest.mark.parametrize("bits", range(1, 9))
def test_streams_of_bits(bits, rng):
    data = rng.integers(256, size=(3, 44)).astype(np.uint8)
    count = 44 * 8 // bits
    each = np.unpackbits(data, axis=1, bitorder="little")[:, : count * bits].reshape(3, count, bits)
    np.testing.assert_array_equal(read_stream(data, bits, count), each @ (1 << np.arange(bits)))


def test_gguf_blocks_are_only_for_gguf_formats():
    q, _ = layer_of("awq-gemm")
    assert not nmm.FORMATS["AWQ"].in_gguf
    with pytest.raises(ValueError, match="to_blocks: GGUF has no awq"):
        q.to_blocks()
    with pytest.raises(ValueError, match="from_blocks: GGUF has no nf4"):
        nmm.QuantizedArray.from_blocks(np.zeros((1, 36), np.uint8), "nf4")
    q, weights = layer_of("mlx/mxfp4")
    np.testing.assert_array_equal(
        decode(nmm.QuantizedArray.from_blocks(q.to_blocks(), q.format)), weights
    )


def test_anything_amiss_is_refused():
    description, parts = take_apart(layer_of("gptq-act-order")[0])
    usual, order = description["variant"], parts["order"]
    variants = [
        {"bits": 4.0},
        {"bits": 9},
        {"bits": 3},
        {"symmetric": 0},
        {"span": [128]},
        {"x": 1},
    ]
    wrong = {
        "format": ["q4_0", "nf4", "x", 3],
        "shape": [None, [], [32, 287], [32, 288.0], [33, 288], "ab", [1 << 70, 288]],
        "variant": [None, {}, [], *(usual | change for change in variants)],
        "group_size": [None, 0, True, "128", 1 << 70],
        "blocks_version": [None, 2, True],
        "extra": [1],
    }
    for key, values in wrong.items():
        for value in values:
            with pytest.raises((TypeError, ValueError)):
                put_together(description | {key: value}, parts)
    for key in description:
        with pytest.raises(KeyError):
            put_together({k: v for k, v in description.items() if k != key}, parts)
    for change in (
        *({"order": o} for o in (order[1:], order + 1, order - 1, order // 2, order.astype("f8"))),
        {"blocks": parts["blocks"][:, 1:]},
        {"blocks": parts["blocks"].view(np.int8)},
        {"extra": order},
    ):
        with pytest.raises((TypeError, ValueError)):
            put_together(description, parts | change)


def test_the_parts_are_copied():
    q, weights = layer_of("gptq-act-order")
    description, parts = take_apart(q)
    again = put_together(description, parts)
    for part in parts.values():
        part[...] = 0
    np.testing.assert_array_equal([decode(q), decode(again)], [weights, weights])
