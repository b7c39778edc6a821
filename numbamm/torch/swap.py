"""Quantizing a model's linear layers in place."""

import fnmatch
from collections.abc import Iterable

import torch

from .._checks import check_type, flag
from ..compression.config import patterns
from ..formats.table import find_layout
from ..ops.array import QuantizedArray
from ..ops.quantize import quantize
from .linear import Linear
from .tensors import to_array

_CALL = "numbamm.torch.quantize_"
_ADAPTERS = "*.lora_*", "*.modules_to_save.*"  # PEFT's, which must go on training
# Of transformers' models. PEFT trains a copy of these, and a quantized one would never change.
_TASK_HEADS = "score", "classifier", "classifier.*", "qa_outputs"


def quantize_(
    model: torch.nn.Module,
    format: str,
    *,
    skip: Iterable[str] = (),
    untie: bool = False,
    exact: bool = False,
) -> torch.nn.Module:
    """Swap a model's `torch.nn.Linear` and transformers' `Conv1D` layers for quantized ones.

    Biases and hooks are kept. If a layer can't be quantized, none is swapped. These stay dense:
    layers whose weight is tied to one that is not swapped, such as an embedding; layers with a
    `forward` or a parametrization of their own; PEFT's adapters; and the classification and
    question-answering heads of transformers' models, which PEFT trains.

    Parameters
    ----------
    model : torch.nn.Module, on the CPU
    format : str
        A name in `numbamm.FORMATS`.
    skip : sequence of str
        Shell patterns of the names of other layers to leave, such as a head that will be trained.
    untie : bool
        Swap tied layers too. They get a quantized copy, which no longer follows the original.
    exact : bool
        As for `Linear`.

    Returns
    -------
    The same model.

    Examples
    --------
    >>> import torch, numbamm.torch
    >>> model = torch.nn.Sequential(torch.nn.Linear(32, 8), torch.nn.ReLU())
    >>> numbamm.torch.quantize_(model, "q4_0")[0]
    Linear(in_features=32, out_features=8, bias=True, format='q4_0')
    """
    check_type(_CALL, "model", model, torch.nn.Module)
    if _is_linear(model):
        raise ValueError(f"{_CALL}: a lone layer can't be swapped; put it in a Sequential")
    find_layout(_CALL, format)
    heads = _TASK_HEADS if hasattr(model, "base_model_prefix") else ()
    skipped = *patterns(_CALL, "skip", skip), *_ADAPTERS, *heads
    layers = _chosen_layers(model, skipped, flag(_CALL, "untie", untie))
    weights: dict[tuple[torch.Tensor, bool], QuantizedArray] = {}
    swapped: dict[torch.nn.Module, Linear] = {}
    for name, layer in layers.items():
        key = layer.weight, _is_conv1d(layer)
        if key not in weights:
            weights[key] = _quantized(name, *key, format)
        swapped[layer] = Linear(weights[key], layer.bias, dtype=layer.weight.dtype, exact=exact)
        hooks = {field: value for field, value in vars(layer).items() if "_hook" in field}
        vars(swapped[layer].train(layer.training)).update(hooks)
    for name, layer in layers.items():
        model.set_submodule(name, swapped[layer])
    return model


def _chosen_layers(
    model: torch.nn.Module, skip: tuple[str, ...], untie: bool
) -> dict[str, torch.nn.Module]:
    modules = dict(model.named_modules(remove_duplicate=False))
    chosen = {
        name: module
        for name, module in modules.items()
        if _is_linear(module) and not any(fnmatch.fnmatchcase(name, each) for each in skip)
    }
    others = (module for name, module in modules.items() if name not in chosen)
    tied = {parameter for module in others for parameter in module.parameters(recurse=False)}
    return {name: module for name, module in chosen.items() if untie or module.weight not in tied}


def _is_linear(module: torch.nn.Module) -> bool:
    is_plain = type(module).forward is torch.nn.Linear.forward or _is_conv1d(module)
    has_own_weight = "weight" in dict(module.named_parameters(recurse=False))
    return is_plain and has_own_weight and "forward" not in vars(module)


def _is_conv1d(module: torch.nn.Module) -> bool:
    """GPT-2's layer, whose weight is (in, out)."""
    return type(module).__name__ == "Conv1D" and type(module).__module__.startswith("transformers.")


def _quantized(name: str, weight: torch.Tensor, transposed: bool, format: str) -> QuantizedArray:
    if not weight.is_cpu:
        raise ValueError(f"{_CALL}: layer {name!r} must be on the CPU, got {weight.device}")
    try:
        return quantize(to_array(weight.T if transposed else weight), format)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{_CALL}: layer {name!r}: {error}") from None
