"""Mimi beside Kyutai's PyTorch code and `rustymimi`, on the trained weights and real speech.

The peers are `pip install torch einops sentencepiece rustymimi` and `pip install --no-deps moshi`.
"""

import itertools
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file

import numbamm as nmm
from numbamm.moshi import Mimi
from numbamm.moshi.audio import AudioReader

from .timing import memory_read_rate, print_table, race

_SPEECH = Path(__file__).parents[2] / "tests/mimi/fixtures/speech.flac"
_FRAME, _CLIP_FRAMES, _WINDOW_FRAMES = 1920, 25, 125
_FULL_WINDOWS_BYTES = 2 * 8 * 250 * 2 * 512 * 4  # two transformers' keys and values
_RENAMES = {
    r"^(decoder)\.layers\.(2|5|8|11)\.conv": r"\1.model.\2.convtr.convtr",
    r"^(..coder)\.layers\.(.*)\.conv": r"\1.model.\2.conv.conv",
    r"^downsample\.conv": "downsample.conv.conv.conv",
    r"^upsample\.conv": "upsample.convtr.convtr.convtr",
    r"_transformer\.": "_transformer.transformer.",
    r"o_proj": "out_proj",
    r"mlp\.fc": "linear",
    r"input_layernorm": "norm1",
    r"post_attention_layernorm": "norm2",
    r"self_attn_layer_scale": "layer_scale_1",
    r"mlp_layer_scale": "layer_scale_2",
    r"semantic_residual_vector_quantizer": "rvq_first",
    r"acoustic_residual_vector_quantizer": "rvq_rest",
    r"layers\.(\d+)\.codebook": r"vq.layers.\1._codebook",
    r"embed_sum": "embedding_sum",
    r"initialized": "_initialized",
}
RoundTrip = Callable[[NDArray[np.float32]], NDArray[np.float32]]


def save_in_kyutais_layout(path: str) -> None:
    """The peers read no other."""
    tensors: dict[str, Any] = {}
    for name, tensor in nmm.load("kyutai/mimi").items():
        for pattern, replacement in _RENAMES.items():
            name = re.sub(pattern, replacement, name)
        tensors[name] = tensor
    for layer in [name.removesuffix("q_proj.weight") for name in tensors if "q_proj" in name]:
        *turned, v = (tensors.pop(f"{layer}{letter}_proj.weight") for letter in "qkv")
        q, k = (w.reshape(8, 2, 32, -1).swapaxes(1, 2).reshape(w.shape) for w in turned)
        tensors[f"{layer}in_proj_weight"] = np.concatenate([q, k, v])
    save_file(tensors, path)


def _ours(path: str, codebooks: int) -> tuple[RoundTrip, RoundTrip]:
    mimi = Mimi.load(path, codebooks)
    stream = mimi.stream()
    return (
        lambda pcm: stream.decode_step(stream.encode_step(pcm)),
        lambda pcm: mimi.decode(mimi.encode(pcm)),
    )


def _pytorch(path: str, codebooks: int) -> tuple[RoundTrip, RoundTrip]:
    os.environ["NO_TORCH_COMPILE"] = "1"  # Kyutai's setting for the CPU
    import torch
    from moshi.models.loaders import get_mimi

    torch.set_num_threads(nmm.get_num_threads())
    streaming, whole = (get_mimi(path, num_codebooks=codebooks) for _ in range(2))
    streaming.streaming_forever(1)

    def round_trip(model: Any) -> RoundTrip:
        return torch.no_grad()(
            lambda pcm: model.decode(model.encode(torch.from_numpy(pcm)[None, None]))[0, 0].numpy()
        )

    return round_trip(streaming), round_trip(whole)


def _rust(path: str, codebooks: int) -> tuple[RoundTrip, RoundTrip]:
    import rustymimi

    streaming, whole = (rustymimi.Tokenizer(path, num_codebooks=codebooks) for _ in range(2))

    def clip(pcm: NDArray[np.float32]) -> Any:
        whole.reset()
        return whole.decode(whole.encode(pcm[None, None]))[0, 0]

    return lambda pcm: streaming.decode_step(streaming.encode_step(pcm[None, None]))[0, 0], clip


def _bytes_read(path: str, codebooks: int) -> int:
    """For a frame, with full attention windows."""
    tensors = nmm.load(path)
    layers = sum(tensor.nbytes for name, tensor in tensors.items() if "_codebook" not in name)
    return layers + codebooks * 2048 * 256 * 4 + _FULL_WINDOWS_BYTES


def _rows(path: str, codebooks: int) -> Iterator[list[str]]:
    with AudioReader(_SPEECH) as audio:
        frames = np.stack(list(audio.blocks(24000, _FRAME)))
    makers = {"numbamm": _ours, "PyTorch": _pytorch, "rustymimi": _rust}
    codecs = {name: make(path, codebooks) for name, make in makers.items()}
    ours, *theirs = (np.hstack([*map(step, frames[:3])]) for step, _ in codecs.values())
    for pcm in theirs:
        np.testing.assert_allclose(ours, pcm, atol=1e-4)
    codecs["numbamm"][0](frames[:_WINDOW_FRAMES].ravel())  # the peers' windows are left emptier

    def row(case: str, times: dict[str, float], limit: str) -> list[str]:
        ours, *theirs = times.values()
        cells = [f"{1e3 * time:.1f} ({time / ours:.1f})" for time in theirs]
        return [case, str(codebooks), f"{1e3 * ours:.1f}", *cells, limit]

    speech, clip = itertools.cycle(frames), frames[:_CLIP_FRAMES].ravel()
    steps = {name: lambda step=step: step(next(speech)) for name, (step, _) in codecs.items()}
    limit = _bytes_read(path, codebooks) / memory_read_rate()
    yield row("one frame", race(steps, rounds=9, seconds=0.1), f"{1e3 * limit:.1f}")
    if codebooks == 8:
        clips = {name: lambda whole=whole: whole(clip) for name, (_, whole) in codecs.items()}
        yield row("a clip of 2 s", race(clips, rounds=3), "")


def report() -> None:
    header = "encoded and decoded", "codebooks", "numbamm, ms", "PyTorch, ms", "rustymimi, ms"
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        save_in_kyutais_layout(path := f"{folder}/mimi.safetensors")
        rows = (row for codebooks in (8, 32) for row in _rows(path, codebooks))
        print_table([*header, "bytes over read rate, ms"], rows)
