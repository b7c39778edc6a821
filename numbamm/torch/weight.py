"""A quantized layer's `weight`, for code that expects a tensor there."""

from typing import Any, NoReturn

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ..ops.array import QuantizedArray, dequantize
from .tensors import to_array, to_tensor


class Weight(torch.Tensor):
    """It has a shape and a dtype, and no memory. Each operation that reads it dequantizes it.

    Writing to it is an error, since the layer would never see the change. A view of it is such a
    tensor too, so that `weight[0] = 0` is refused as well.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl
    _source: QuantizedArray | torch.Tensor

    @classmethod
    def over(cls, source: QuantizedArray | torch.Tensor, dtype: torch.dtype) -> "Weight":
        strides = source.stride() if isinstance(source, torch.Tensor) else None
        weight: Weight = torch.Tensor._make_wrapper_subclass(
            cls, source.shape, strides=strides, dtype=dtype, device="cpu"
        )
        weight._source = source
        return weight

    @property
    def data(self) -> "Weight":
        return self

    @data.setter
    def data(self, _value: Any) -> NoReturn:
        refuse_to_write()

    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        self.requires_grad_(wanted)

    def requires_grad_(self, requires_grad: bool = True) -> "Weight":
        if requires_grad:
            refuse_to_write()
        return self

    def numpy(self, *, force: bool = False) -> Any:
        return self.dense().clone().numpy(force=force)

    def tolist(self) -> Any:
        return self.dense().tolist()

    def dense(self) -> torch.Tensor:
        if isinstance(self._source, torch.Tensor):
            return self._source
        dtype = to_array(torch.empty(0, dtype=self.dtype, device="cpu")).dtype
        return to_tensor(dequantize(self._source, dtype))

    @classmethod
    def __torch_dispatch__(cls, operation: Any, _types: Any, args: Any, kwargs: Any = None) -> Any:
        kwargs, parameters = kwargs or {}, operation._schema.arguments
        given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
        written = [given.get(p.name) for p in parameters if p.alias_info and p.alias_info.is_write]
        if any(isinstance(tensor, cls) for tensor in tree_leaves(written)):
            refuse_to_write()
        args, kwargs = tree_map_only(cls, cls.dense, (args, kwargs))
        result = operation(*args, **kwargs)
        if not operation.is_view:
            return result
        return tree_map_only(torch.Tensor, lambda view: cls.over(view, view.dtype), result)

    def __repr__(self) -> str:
        return repr(self.dense())


def refuse_to_write() -> NoReturn:
    raise RuntimeError(
        "the weight of a numbamm.torch.Linear is quantized, and can't be changed. Change the dense"
        " model before quantize_: to merge a LoRA adapter, load it onto the dense model. To"
        " train this layer, give its name in quantize_'s skip=."
    )
