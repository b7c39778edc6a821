"""Gradient compression as a communication hook of `DistributedDataParallel`."""

import gc
import itertools
import sys
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch.amp import GradScaler
from torch.nn.parallel import DistributedDataParallel

from .._checks import check_type
from .._errors import NonFiniteGradientError
from ..compression.collectives import Bytes, Collectives
from ..compression.compressor import GradientCompressor
from ..compression.config import GradientCompressionConfig
from .tensors import FLOAT_DTYPES, to_array, to_tensor
from .threads import on_torchs_threads

_CALL = "numbamm.torch.compress_gradients"


def compress_gradients(
    ddp_model: DistributedDataParallel,
    config: GradientCompressionConfig,
    *,
    scaler: GradScaler | None = None,
    **compressor_options: Any,
) -> "HookState":
    """Make a DDP model average its gradients through a `GradientCompressor`.

    Residuals are kept by parameter name, in true units. If any rank's gradient is not finite, every
    rank's become NaN, so that a `GradScaler` skips the step, and no state changes.

    Parameters
    ----------
    ddp_model : DistributedDataParallel
    config : GradientCompressionConfig
    scaler : torch.amp.GradScaler, optional
        What scales this model's loss. The default is the one in use in the process, if there is
        one. If the process scales other losses differently, it must be given.
    **compressor_options
        As for `GradientCompressor`.

    Returns
    -------
    The hook's state
        It has `state_dict()`, `load_state_dict(state)`, `bytes_sent` and `bytes_received`. Each
        rank has its own.

    Examples
    --------
    >>> import torch, torch.distributed as dist, numbamm as nmm, numbamm.torch
    >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    >>> model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1, bias=False))
    >>> state = numbamm.torch.compress_gradients(model, nmm.GradientCompressionConfig(True, 0.25))
    >>> model(torch.tensor([4.0, -3.0, 2.0, 1.0])).backward()
    >>> model.module.weight.grad, state.state_dict()["residual/weight"]
    (tensor([[4., 0., 0., 0.]]), tensor([[ 0., -3.,  2.,  1.]]))
    >>> dist.destroy_process_group()
    """
    check_type(_CALL, "ddp_model", ddp_model, DistributedDataParallel)
    if scaler is not None:
        check_type(_CALL, "scaler", scaler, GradScaler)
    if ddp_model.skip_all_reduce_unused_params:
        raise ValueError(f"{_CALL}: it needs every bucket, so skip_all_reduce_unused_params is out")
    state = HookState(ddp_model, GradientCompressor(config, **compressor_options), scaler)
    ddp_model.register_comm_hook(state, _hook)
    return state


def _hook(state: "HookState", bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    return state.add(bucket)


class HookState:
    """One rank's compressor, and the buckets that wait for the last of a backward pass.

    All buckets are reduced together, because an overflow in any must leave every residual alone.
    """

    def __init__(
        self,
        model: DistributedDataParallel,
        compressor: GradientCompressor,
        scaler: GradScaler | None,
    ) -> None:
        self._compressor, self._group = compressor, model.process_group
        self._may_be_unused, self._scale = model.find_unused_parameters, _LossScale(scaler)
        self._names = {parameter: name for name, parameter in model.module.named_parameters()}
        self._waiting: list[tuple[torch.Tensor, torch.futures.Future[torch.Tensor]]] = []
        self._gradients: dict[str, torch.Tensor] = {}

    @property
    def bytes_sent(self) -> int:
        return self._compressor.bytes_sent

    @property
    def bytes_received(self) -> int:
        return self._compressor.bytes_received

    def state_dict(self) -> dict[str, torch.Tensor]:
        """`GradientCompressor.state_dict`, as tensors."""
        return {key: to_tensor(array) for key, array in self._compressor.state_dict().items()}

    def load_state_dict(self, state_dict: Mapping[str, Any], /) -> None:
        if isinstance(state_dict, Mapping):
            state_dict = {
                key: value.cpu() if isinstance(value, torch.Tensor) else value
                for key, value in state_dict.items()
            }
        self._compressor.load_state_dict(state_dict)

    def add(self, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        buffer = bucket.buffer()
        if buffer.is_sparse or buffer.dtype not in FLOAT_DTYPES:
            got = f"{buffer.layout} and {buffer.dtype}"
            raise TypeError(f"{_CALL}: gradients must be dense floats, got {got}")
        if bucket.index() == 0:
            self._waiting, self._gradients = [], {}
        for parameter, gradient in zip(bucket.parameters(), bucket.gradients(), strict=True):
            if not parameter.is_contiguous():  # DDP lays it out as it lies, and not as it says
                strides = torch.empty_like(parameter, device="meta").stride()
                gradient = gradient.as_strided(parameter.shape, strides)
            self._gradients[self._names[parameter]] = gradient
        future = torch.futures.Future(devices=None if buffer.is_cpu else [buffer.device])
        self._waiting.append((buffer, future))
        if bucket.is_last():
            self._average(_TorchCollectives(self._group, buffer.device))
            for buffer, waiting in self._waiting:
                waiting.set_result(buffer)
        return future

    def _average(self, peers: Collectives) -> None:
        arrays = {name: to_array(gradient.cpu()) for name, gradient in self._gradients.items()}
        if self._may_be_unused:  # DDP drops the mean of a parameter that no rank used
            users = np.array([array.any() for array in arrays.values()], np.int64)
            peers.add(users)
            arrays = {name: arrays[name] for name, used in zip(arrays, users, strict=True) if used}
        scale = self._scale()
        try:
            means = on_torchs_threads(
                self._compressor._allreduce, _CALL, peers, arrays, None, scale
            )
        except NonFiniteGradientError:
            for buffer, _ in self._waiting:
                buffer.fill_(torch.nan)
            return
        for name, mean in means.items():
            gradient = self._gradients[name]
            torch.mul(to_tensor(mean).to(gradient.device), scale, out=gradient)


class _LossScale:
    """DDP tells a hook nothing of loss scaling, so unless it is given, the scaler is looked for.

    The search is slow, so it is repeated only when a scaler has gone, or when one may have been
    made: each holds a reference to its class. A scaler is in use once it has scaled a loss.
    """

    def __init__(self, scaler: GradScaler | None) -> None:
        self._given, self._references = scaler, [0]
        self._found: list[weakref.ref[GradScaler]] = []

    def __call__(self) -> float:
        if self._given is not None:
            return float(self._given.get_scale())
        scalers = [found() for found in self._found]
        if None in scalers or self._references != _references_to(GradScaler):
            del scalers
            gc.collect()
            scalers = [each for each in gc.get_objects() if issubclass(type(each), GradScaler)]
            self._found, self._references = [*map(weakref.ref, scalers)], _references_to(GradScaler)
        in_use: list[Any] = [each for each in scalers if getattr(each, "_scale", None) is not None]
        scales = {float(scaler.get_scale()) for scaler in in_use} or {1.0}
        if len(scales) > 1:
            raise ValueError(f"{_CALL}: GradScalers with scales {scales} are in use; give scaler=")
        return scales.pop()


def _references_to(cls: type) -> list[int]:
    """How many there are to a class, and to each class below it."""
    below = map(_references_to, cls.__subclasses__())
    return [sys.getrefcount(cls), *itertools.chain.from_iterable(below)]


class _TorchCollectives(Collectives):
    """The bytes go by way of the model's device, as its process group expects."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        super().__init__(group.rank(), group.size())
        self._group, self._device = group, device

    def _all_reduce(self, array: NDArray[Any]) -> None:
        host = torch.from_numpy(array)
        dist.all_reduce(sums := host.to(self._device), group=self._group)
        host.copy_(sums)

    def _all_gather(self, data: Bytes, out: Bytes, lengths: list[int]) -> None:
        # Gloo gathers only equal lengths.
        self._all_to_all(np.concatenate([data] * self.size), [data.size] * self.size, out, lengths)

    def _all_to_all(
        self, data: Bytes, data_lengths: list[int], out: Bytes, lengths: list[int]
    ) -> None:
        host, sent = torch.from_numpy(out), torch.from_numpy(data).to(self._device)
        received = host.to(self._device)
        dist.all_to_all_single(received, sent, lengths, data_lengths, group=self._group)
        host.copy_(received)
