"""A linear layer whose weight stays packed, forwards and backwards."""

import json
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from .._arrays import native
from .._checks import check_type, flag
from .._errors import FormatError
from ..ops.arguments import as_float_array
from ..ops.array import QuantizedArray
from ..ops.matmul import matmul
from ..ops.qmatmul import qmatmul
from ..ops.stored import put_together, take_apart
from .tensors import FLOAT_DTYPES, to_array, to_tensor
from .threads import on_torchs_threads
from .weight import Weight, refuse_to_write

_CALL = "numbamm.torch.Linear"
_STATE_VERSION = 1


class Linear(torch.nn.Linear):
    """`x @ q.T + bias` on the CPU. Gradients reach `x` and the bias; the weight is frozen.

    The result has `x`'s dtype, or autocast's. It is a `torch.nn.Linear`, so PEFT adapts it.

    Parameters
    ----------
    q : QuantizedArray of shape (out_features, in_features)
    bias : tensor or array of shape (out_features,), optional
        A `Parameter` is used as it is. Anything else is copied into a new one.
    dtype : torch.dtype, optional
        What `weight` is read as. The default is torch's.
    exact : bool
        As for `qmatmul`. The backward product always keeps its gradient in floats.

    Attributes
    ----------
    quantized : QuantizedArray
    weight : torch.Tensor
        It takes no memory, is dequantized when read, and can't be written to.

    Examples
    --------
    >>> import numpy as np, torch, numbamm as nmm, numbamm.torch
    >>> layer = numbamm.torch.Linear(nmm.quantize(np.ones((2, 32)), "q4_0"))
    >>> x = torch.ones(32, requires_grad=True)
    >>> layer(x).sum().backward()
    >>> x.grad[:3]
    tensor([2., 2., 2.])
    """

    def __init__(
        self,
        q: QuantizedArray,
        bias: Any = None,
        *,
        dtype: torch.dtype | None = None,
        exact: bool = False,
    ) -> None:
        torch.nn.Module.__init__(self)  # its parent would allocate a dense weight
        check_type(_CALL, "q", q, QuantizedArray)
        if q.ndim != 2:
            raise ValueError(f"{_CALL}: q must have shape (N, K), got {q.shape}")
        self._dtype = _checked_dtype("dtype", dtype or torch.get_default_dtype())
        self.quantized, self.exact = q, flag(_CALL, "exact", exact)
        self.out_features, self.in_features = q.shape
        self.register_parameter("bias", None if bias is None else _as_bias(bias, len(q)))

    @property
    def weight(self) -> torch.Tensor:
        return Weight.over(self.quantized, self._dtype)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            refuse_to_write()
        super().__setattr__(name, value)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        check_type(_CALL, "the input", input, torch.Tensor)
        _checked_dtype("the input", input.dtype)
        _check_device("the input", input)
        if input.shape[-1:] != (self.in_features,):
            got = tuple(input.shape)
            raise ValueError(f"{_CALL}: the input must be (..., {self.in_features}), got {got}")
        if torch.is_autocast_enabled("cpu") and input.dtype != torch.float64:
            input = input.to(torch.get_autocast_dtype("cpu"))
        apply = _Forward.apply
        if torch.compiler.is_compiling():  # which would try to trace the kernels' Python
            apply = torch.compiler.disable(apply)
        return apply(input, self.bias, self.quantized, self.exact)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={self.quantized.format!r}"

    def named_modules(self, memo: Any = None, prefix: str = "", *args: Any, **options: Any) -> Any:
        # Only here does a layer learn where it is. PEFT walks a model as soon as it adapts it.
        if "modules_to_save" in prefix.split("."):
            raise RuntimeError(
                f"PEFT is to train {prefix!r}, but it is quantized and would never change. Give"
                " its name in quantize_'s skip=."
            )
        return super().named_modules(memo, prefix, *args, **options)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """What `to`, `float` and their like call."""
        converted = fn(torch.empty(0, dtype=self._dtype, device="cpu"))
        _check_device("the layer", converted)
        self._dtype = _checked_dtype("the layer", converted.dtype)
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """The blocks are under `weight`, so a dense model refuses them for their shape."""
        description, parts = take_apart(self.quantized)
        text = json.dumps({"version": _STATE_VERSION, "parts": list(parts), "array": description})
        destination[f"{prefix}weight_format"] = torch.tensor([*text.encode()], dtype=torch.uint8)
        for name, part in parts.items():
            destination[prefix + _key(name)] = to_tensor(np.require(part, requirements=["C", "W"]))
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        rest = dict(state_dict)
        if f"{prefix}weight" not in rest:
            missing_keys.append(f"{prefix}weight")
        elif f"{prefix}weight_format" not in rest:
            error_msgs.append(f"{prefix}weight is dense; load it before calling quantize_")
        elif (q := _take_weight(rest, prefix)).shape != self.quantized.shape:
            error_msgs.append(f"{prefix}weight is {q.shape}, but must be {self.quantized.shape}")
        else:
            self.quantized = q
        super()._load_from_state_dict(
            rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )


class _Forward(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, x: torch.Tensor, bias: torch.Tensor | None, q: QuantizedArray, exact: bool
    ) -> torch.Tensor:
        context.q, context.bias_dtype = q, None if bias is None else bias.dtype
        biases = None if bias is None else to_array(bias)
        return to_tensor(on_torchs_threads(qmatmul, to_array(x), q, bias=biases, exact=exact))

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        for_x = for_bias = None
        if context.needs_input_grad[0]:
            for_x = _Backward.apply(gradient, context.q)
        if context.needs_input_grad[1]:
            for_bias = gradient[None].flatten(0, -2).sum(0, dtype=context.bias_dtype)
        return for_x, for_bias, None, None


class _Backward(torch.autograd.Function):
    """It has a gradient of its own, for penalties on gradients."""

    @staticmethod
    def forward(context: Any, gradient: torch.Tensor, q: QuantizedArray) -> torch.Tensor:
        context.q = q
        return to_tensor(on_torchs_threads(matmul, to_array(gradient), q))

    @staticmethod
    def backward(context: Any, x: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _Forward.apply(x, None, context.q, True), None


def _key(part: str) -> str:
    return "weight" if part == "blocks" else f"weight_{part}"


def _take_weight(state: dict[str, Any], prefix: str) -> QuantizedArray:
    """Remove a weight's entries from `state`, and put them together."""
    try:
        stored = json.loads(to_array(state.pop(f"{prefix}weight_format").cpu()).tobytes())
        if stored["version"] != _STATE_VERSION:
            raise ValueError(f"it has version {stored['version']}, not {_STATE_VERSION}")
        parts = {name: to_array(state.pop(prefix + _key(name)).cpu()) for name in stored["parts"]}
        return put_together(stored["array"], parts)
    except (KeyError, TypeError, ValueError) as error:
        raise FormatError(f"load_state_dict: {prefix}weight can't be read: {error}") from None


def _as_bias(bias: Any, length: int) -> torch.nn.Parameter:
    if not isinstance(bias, torch.Tensor):
        array = as_float_array(_CALL, "bias", bias)
        bias = to_tensor(array.astype(native(array.dtype), order="C"))
    _checked_dtype("bias", bias.dtype)
    _check_device("bias", bias)
    if bias.shape != (length,):
        raise ValueError(f"{_CALL}: bias must have shape ({length},), got {tuple(bias.shape)}")
    return (
        bias if isinstance(bias, torch.nn.Parameter) else torch.nn.Parameter(bias.detach().clone())
    )


def _checked_dtype(name: str, dtype: Any) -> torch.dtype:
    if dtype not in FLOAT_DTYPES:
        raise TypeError(
            f"{_CALL}: {name} must be float16, bfloat16, float32 or float64, got {dtype}"
        )
    return dtype


def _check_device(name: str, tensor: torch.Tensor) -> None:
    if not tensor.is_cpu:
        raise ValueError(f"{_CALL}: {name} must be on the CPU, got {tensor.device}")
