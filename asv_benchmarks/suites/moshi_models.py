"""Kyutai's language models at full size, with random weights, and conversations to time."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

import numbamm as nmm
from numbamm.io.entries import Entry
from numbamm.io.settings import Settings
from numbamm.moshi import GenerateConfig, LogitsProcessor, MoshiGenState, MoshiLm, step_many
from numbamm.moshi.architecture import MOSHI_7B, Architecture
from numbamm.moshi.stored import StoredModel
from numbamm.ops.gpu import device_of

_1B = MOSHI_7B | {"dim": 2048, "num_heads": 16, "num_layers": 16, "max_period": 1e5}
CONFIGS: dict[str, dict[str, Any]] = {
    "7b": MOSHI_7B,
    "stt-1b": _1B | {"context": 750, "text_card": 8000, "n_q": 32, "dep_q": 0, "delays": [0] * 33},
    "hibiki-1b": _1B | {"context": 1500, "text_card": 48000, "delays": [0, *2 * [0, *7 * [2]]]},
}
_DISTINCT_ROWS = 257  # repeated down each matrix, which costs a product no less


def shapes(config: dict[str, Any]) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Each tensor, by the names of Kyutai's PyTorch code."""
    wide, narrow, text, codes = (config[k] for k in ("dim", "depformer_dim", "text_card", "card"))

    def stack(name: str, width: int, layers: int, sets: list[str]) -> Iterator[Any]:
        for stem in (f"{name}.layers.{n}" for n in range(layers)):
            yield from ((f"{stem}.norm{n}.alpha", (1, 1, width)) for n in (1, 2))
            for number, part in enumerate(sets):
                yield f"{stem}.self_attn.in_projs.{number}.weight", (3 * width, width)
                yield f"{stem}.self_attn.out_projs.{number}.weight", (width, width)
                yield f"{stem}.gating{part}.linear_in.weight", (11 * width // 2, width)
                yield f"{stem}.gating{part}.linear_out.weight", (width, 11 * width // 4)

    yield "text_emb.weight", (text + 1, wide)
    yield from ((f"emb.{n}.weight", (codes + 1, wide)) for n in range(config["n_q"]))
    yield from stack("transformer", wide, config["num_layers"], [""])
    yield "out_norm.alpha", (1, 1, wide)
    yield "text_linear.weight", (text, wide)
    if slices := range(config["dep_q"]):
        yield from stack(
            "depformer", narrow, config["depformer_num_layers"], [f".{n}" for n in slices]
        )
        yield "depformer_text_emb.weight", (text + 1, narrow)
        yield from ((f"depformer_emb.{n}.weight", (codes + 1, narrow)) for n in slices[:-1])
        yield from ((f"depformer_in.{n}.weight", (narrow, wide)) for n in slices)
        yield from ((f"linears.{n}.weight", (codes, narrow)) for n in slices)


@functools.cache
def _rows(columns: int, format: str) -> Any:
    rows = np.random.default_rng(columns).normal(0, columns**-0.5, (_DISTINCT_ROWS, columns))
    if format in nmm.FORMATS:
        return nmm.quantize(rows.astype(np.float32), format).to_blocks()
    return rows.astype(ml_dtypes.bfloat16 if format == "bfloat16" else format)


def _matrix(shape: tuple[int, ...], format: str) -> Any:
    rows = _rows(shape[1], format)[np.arange(shape[0]) % _DISTINCT_ROWS]
    is_dense = format not in nmm.FORMATS
    return rows if is_dense else nmm.QuantizedArray.from_blocks(rows, format, shape=shape)


def random_tensors(name: str, format: str) -> dict[str, Entry]:
    """As `quantize=format` would leave them. `format` is one of GGUF's, or a float dtype."""
    entries = {}
    for tensor, shape in shapes(CONFIGS[name]):
        kind = "q8_0" if "emb." in tensor and format in nmm.FORMATS else format
        dtype = None if kind in nmm.FORMATS else np.dtype(kind)
        matrix = Entry(functools.partial(_matrix, shape, kind), kind, shape, dtype=dtype)
        entries[tensor] = matrix if len(shape) == 2 else Entry.of(np.ones(shape, np.float32))
    return entries


def random_model(name: str, format: str) -> StoredModel:
    def no_tokenizer() -> bytes:
        raise FileNotFoundError

    architecture = Architecture(Settings(Path(name), CONFIGS[name]))
    return StoredModel(Path(name), architecture, random_tensors(name, format), no_tokenizer)


def random_lm(name: str, format: str, gpu: Any = None) -> MoshiLm:
    return MoshiLm._of(random_model(name, format), device_of("random_lm", gpu), exact=False)


def step_bytes(name: str, format: str, positions: int, cache_itemsize: int = 2) -> float:
    """The matrices and the cache that one step reads."""
    config = CONFIGS[name]
    weights = sum(s[0] * s[1] for n, s in shapes(config) if len(s) == 2 and "emb." not in n)
    each = nmm.FORMATS[format].bits_per_weight / 8
    return weights * each + 2 * config["num_layers"] * config["dim"] * positions * cache_itemsize


def conversation(lm: MoshiLm, full: bool = False, **changes: Any) -> Callable[[], object]:
    """A function that takes the next step, with Kyutai's usual sampling."""
    config = GenerateConfig.for_model(lm, **changes)
    state = MoshiGenState(None, LogitsProcessor(0.7, 25, 0), LogitsProcessor(0.8, 250, 1), config)
    random, token = np.random.default_rng(0), config.text_start_token

    def step() -> None:
        nonlocal token
        codes = random.integers(config.audio_pad_token(), size=config.input_audio_codebooks)
        token = state.step(lm, token, codes)

    step()
    if full:
        fill_cache(state)
    return step


def conversations(lm: MoshiLm, count: int, full: bool = False) -> Callable[[], object]:
    """A function that takes the next step of so many at once."""
    config, random = GenerateConfig.for_model(lm), np.random.default_rng(0)
    samplers = LogitsProcessor(0.7, 25, 0), LogitsProcessor(0.8, 250, 1)
    states = [MoshiGenState(None, *samplers, config) for _ in range(count)]
    tokens = [config.text_start_token] * count

    def step() -> None:
        codes = random.integers(
            config.audio_pad_token(), size=(count, config.input_audio_codebooks)
        )
        tokens[:] = step_many(lm, states, tokens, codes)

    step()
    for state in states if full else ():
        fill_cache(state)
    return step


def fill_cache(state: MoshiGenState) -> None:
    """Noise in place of thousands of steps, for a state on the CPU that has taken one."""
    assert state._memory
    (cache,) = state._memory.caches
    for rings in cache._rings:
        rings._pages[...] = 0x3C  # about 1 in float16
    state._text.extend([state.config().text_pad_token] * cache.length)
