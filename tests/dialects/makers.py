"""The makers' checkpoints in `fixtures`, and ways to read and to alter them."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

import numbamm as nmm
from numbamm.io.safetensors import read_safetensors
from numbamm.ops.stored import take_apart

FIXTURES = Path(__file__).parent / "fixtures"
MODELS = sorted(p.parent.name for p in FIXTURES.glob("[!r]*/expected.npz"))  # not "refused-"


def expected(model):
    with np.load(FIXTURES / model / "expected.npz") as file:
        return dict(file)


def layer_of(name):
    """From "model" or "model/layer": the array, and the weights that its maker decodes."""
    model, _, layer = name.partition("/")
    key = f"{layer or 'layer'}.weight"
    return nmm.load(FIXTURES / model)[key], expected(model)[key]


def decode(q):
    """`dequantize` by the NumPy decoder, which compiles nothing."""
    _, parts = take_apart(q)
    blocks = parts["blocks"]
    with np.errstate(all="ignore"):
        weights = q._storage.layout.decode(blocks.reshape(-1, blocks.shape[-1]))[:, : q.shape[-1]]
    if "order" in parts:
        weights = weights[:, np.argsort(parts["order"])]
    return weights.reshape(q.shape)


def raw(model):
    """A model's config, and its tensors as they are stored."""
    tensors = read_safetensors(FIXTURES / model / "model.safetensors").tensors
    (config,) = (FIXTURES / model).glob("*config.json")
    return json.loads(config.read_text()), {name: make().copy() for name, make in tensors.items()}


def write(folder, config, tensors, file="config.json"):
    folder.mkdir(exist_ok=True)
    if config is not None:
        (folder / file).write_text(json.dumps(config))
    (folder / "model.safetensors").unlink(missing_ok=True)  # it may still be mapped
    save_file({k: v.copy(order="C") for k, v in tensors.items()}, folder / "model.safetensors")
    return folder


def altered(folder, model, settings=(), tensors=()):
    """A copy with some settings and some of the layer's tensors replaced; None drops a tensor."""
    config, stored = raw(model)
    config.get("quantization", config.get("quantization_config")).update(settings)
    stored |= {name if "." in name else f"layer.{name}": t for name, t in dict(tensors).items()}
    (file,) = (FIXTURES / model).glob("*config.json")
    return write(folder, config, {k: v for k, v in stored.items() if v is not None}, file.name)


def act_order_gptq(rng, rows, columns):
    """A random layer's tensors, of 4 bits in groups of 16, and the weights that they stand for."""
    codes, groups = rng.integers(16, size=(columns, rows)), rng.permutation(columns) // 16
    scales = rng.uniform(0.02, 0.05, (columns // 16, rows)).astype(np.float16)
    words = (codes.reshape(-1, 8, rows) << 4 * np.arange(8)[:, None]).sum(axis=1).astype(np.int32)
    zeros = np.full((columns // 16, rows // 8), 0x77777777, np.int32)  # 8, less one
    stored = {"qweight": words, "qzeros": zeros, "scales": scales, "g_idx": groups.astype(np.int32)}
    return stored, ((codes - 8) * scales[groups].astype("f")).T.astype("f")
