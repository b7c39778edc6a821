import copy
import io
import pickle
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import numbamm as nmm
from numbamm.torch import Linear, quantize_, tensors

SAMPLES = Path(__file__).parent / "samples"
DIALECTS = Path(__file__).parents[1] / "dialects" / "fixtures"


@pytest.fixture
def q(rng):
    return nmm.quantize(rng.standard_normal((24, 64), np.float32) / 8, "q4_0")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def dense(q, dtype=torch.float64):
    return torch.from_numpy(nmm.dequantize(q)).to(dtype)


@pytest.mark.parametrize(
    ("dtype", "exact", "tolerance"),
    [(torch.float32, True, 1e-5), (torch.float32, False, 0.03), (torch.bfloat16, False, 0.06)],
)
@pytest.mark.parametrize("leading", [(), (0,), (3, 5)])
def test_values_and_gradients_are_torchs(dtype, exact, tolerance, leading, q):
    layer = Linear(q, torch.randn(24, dtype=dtype), exact=exact)
    x = torch.randn(*leading, 128, dtype=dtype)[..., ::2].requires_grad_()
    wide, bias = (each.detach().double().requires_grad_() for each in (x, layer.bias))
    ours, theirs = layer(x).mul_(2), F.linear(wide, dense(q), bias) * 2
    gradient = torch.randn_like(ours) / 4
    ours.backward(gradient), theirs.backward(gradient.double())
    assert ours.dtype == x.grad.dtype == dtype
    for got, expected in (ours, theirs), (x.grad, wide.grad), (layer.bias.grad, bias.grad):
        assert_close(got.double(), expected, rtol=tolerance, atol=tolerance)


def test_a_penalty_on_the_gradient(q):
    x, gradients = torch.randn(3, 64, requires_grad=True), []
    for layer in Linear(q, exact=True), lambda x: F.linear(x, dense(q, torch.float32)):
        (slope,) = torch.autograd.grad(layer(x).tanh().sum(), x, create_graph=True)
        gradients += torch.autograd.grad(slope.square().sum(), x)
    assert_close(*gradients, rtol=1e-4, atol=1e-4)


def test_autocast(q):
    layer, x = Linear(q, np.ones(24, np.float32)), torch.randn(3, 64, requires_grad=True)
    with torch.autocast("cpu"):
        y = layer(x)
    y.sum().backward()
    assert (y.dtype, x.grad.dtype) == (torch.bfloat16, torch.float32)
    assert_close(y, layer(x.bfloat16()))
    assert_close(layer.bias.grad, torch.full([24], 3.0))


@pytest.mark.parametrize("dtype", tensors.FLOAT_DTYPES)
def test_tensors_cross_without_a_copy(dtype):
    tensor = torch.randn(4, 6, dtype=dtype, requires_grad=True).T
    back = tensors.to_tensor(tensors.to_array(tensor))
    assert (back.data_ptr(), back.stride(), back.dtype) == (tensor.data_ptr(), (1, 6), dtype)


def test_the_weight_reads_as_a_tensor(q):
    layer = Linear(q)
    assert (layer.weight.shape, layer.weight.dtype) == ((24, 64), torch.float32)
    assert_close(layer.weight.T[3] + 0, dense(q, torch.float32)[:, 3])
    assert layer.bfloat16().weight.dtype == torch.bfloat16
    assert_close(layer.weight.clone(), dense(q, torch.bfloat16))
    assert not [*layer.parameters()]


@pytest.mark.parametrize(
    "statement",
    [
        "layer.weight.data += 1",
        "layer.weight.data = torch.ones(24, 64)",
        "layer.weight = torch.nn.Parameter(torch.ones(24, 64))",
        "layer.weight[0] = 0",
        "layer.weight.detach().T.zero_()",
        "torch.add(torch.ones(24, 64), 1, out=layer.weight)",
        "layer.reset_parameters()",
        "layer.weight.requires_grad = True",
        "layer.weight.requires_grad_()",
    ],
)
def test_a_write_to_the_weight_is_never_lost(statement, q):
    with pytest.raises(RuntimeError, match="quantized, and can't be changed"):
        exec(statement, {"layer": Linear(q), "torch": torch})


def through_torch(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def through_safetensors(state):
    return safetensors.torch.load(safetensors.torch.save(state))


@pytest.mark.parametrize("store", [through_torch, through_safetensors])
def test_a_state_round_trips_whole(store, q):
    folder = next(DIALECTS.glob("gptq*act*"))
    reordered = next(w for w in nmm.load(folder).values() if isinstance(w, nmm.QuantizedArray))
    for weight in q[3:], reordered, nmm.quantize(np.asarray(q)[:, :50] / 999, "nvfp4"):
        saved = Linear(weight, torch.randn(len(weight)))
        loaded = Linear(nmm.quantize(np.ones(weight.shape), "q4_0"), torch.zeros(len(weight)))
        loaded.load_state_dict(store(saved.state_dict()))
        for twin in loaded, copy.deepcopy(saved), pickle.loads(pickle.dumps(saved)):
            assert twin.quantized.format == weight.format
            assert torch.equal(twin.weight, saved.weight)
            assert torch.equal(twin.bias, saved.bias)


def test_the_stored_state_opens():
    layer = Linear(nmm.quantize(np.zeros((2, 32)), "q4_0"), np.zeros(2))
    layer.load_state_dict(safetensors.torch.load_file(SAMPLES / "linear-v1.safetensors"))
    assert layer.weight.tolist() == [[*range(-8, 8)] * 2, [0.5] * 32]
    assert layer.bias.tolist() == [1, 2]


def test_states_that_do_not_fit_are_refused(q):
    layer, plain = Linear(q), torch.nn.Linear(64, 24, bias=False)
    for target, source, words in [
        (layer, plain.state_dict(), "weight is dense"),
        (layer, Linear(q[1:]).state_dict(), r"must be \(24, 64\)"),
        (plain, layer.state_dict(), "size mismatch"),
    ]:
        with pytest.raises(RuntimeError, match=words):
            target.load_state_dict(source, strict=False)
    with pytest.raises(RuntimeError, match="Missing key"):
        layer.load_state_dict({})
    with pytest.raises(nmm.FormatError, match="weight can't be read"):
        layer.load_state_dict(layer.state_dict() | {"weight": torch.ones(24, 36)})
    assert layer.quantized is q


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda q: Linear(np.ones((2, 32))), TypeError),
        (lambda q: Linear(q[0]), ValueError),
        (lambda q: Linear(q, torch.ones(3)), ValueError),
        (lambda q: Linear(q)(torch.ones(63)), ValueError),
        (lambda q: Linear(q)(torch.ones(64, dtype=torch.int32)), TypeError),
        (lambda q: Linear(q)(torch.ones(64, device="meta")), ValueError),
        (lambda q: Linear(q).to("meta"), ValueError),
        (lambda q: quantize_(torch.nn.Linear(32, 2), "q4_0"), ValueError),
        (lambda q: quantize_(torch.nn.ReLU(), "q4"), ValueError),
        (lambda q: quantize_({}, "q4_0"), TypeError),
    ],
)
def test_bad_arguments(call, error, q):
    with pytest.raises(error, match=r"numbamm\.torch"):
        call(q)


class Doubling(torch.nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def test_what_is_swapped_and_what_stays():
    names = "plain", "shares", "head", "skipped"
    model = torch.nn.ModuleDict({name: torch.nn.Linear(32, 32) for name in names})
    model.update(
        {"again": model.plain, "table": torch.nn.Embedding(32, 32), "own": Doubling(32, 4)}
    )
    model.shares.weight, model.head.weight = model.plain.weight, model.table.weight
    bias, seen = model.plain.bias, []
    model.plain.register_forward_hook(lambda *_: seen.append(1))
    quantize_(model.eval(), "q4_0", skip=["skip*"])
    assert [name for name, m in model.items() if type(m) is Linear] == ["plain", "shares", "again"]
    assert model.again is model.plain
    assert model.shares.quantized is model.plain.quantized
    assert model.plain.bias is bias
    model.plain(torch.ones(32))
    assert (seen, model.plain.training) == ([1], False)
    assert type(quantize_(model, "q4_0", untie=True).head) is Linear


def test_a_layer_that_fails_leaves_the_model_alone():
    model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Linear(32, 32))
    model[1].weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match="layer '1'"):
        quantize_(model, "q4_0")
    assert type(model[0]) is torch.nn.Linear


def rounded_like(model, quantized):
    """The dense model, with the values of the quantized one's weights."""
    for name, layer in quantized.named_modules():
        if isinstance(layer, Linear):
            twin, weight = model.get_submodule(name), dense(layer.quantized, torch.float32)
            twin.weight.data = (
                weight if isinstance(twin, torch.nn.Linear) else weight.T.contiguous()
            )
    return model


@pytest.mark.parametrize("training", [True, False])
def test_torchs_own_transformer_which_reads_weights(training):
    model = torch.nn.TransformerEncoderLayer(32, 2, 64, 0.0, batch_first=True).train(training)
    ours, x = quantize_(copy.deepcopy(model), "q4_0", exact=True), torch.randn(2, 5, 32)
    with torch.set_grad_enabled(training):
        assert_close(ours(x), rounded_like(model, ours)(x))


@pytest.mark.slow
def test_torch_compile(q):
    model, x = torch.nn.Sequential(Linear(q), torch.nn.ReLU()), torch.randn(3, 64)
    assert_close(torch.compile(model, backend="eager")(x), model(x))
