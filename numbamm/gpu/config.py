"""How a `Gpu` is set up. The names and defaults are those of scirs2-series."""

import dataclasses
import enum
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .._checks import check_type, flag, integer_within, real_number

LARGEST_TILE = 128, 128, 64  # of the tensor-core kernels that every supported GPU has room for
_MOST = (1 << 63) - 1


class MemoryStrategy(enum.Enum):
    """Where a `Gpu`'s memory comes from.

    Examples
    --------
    >>> import numbamm as nmm
    >>> nmm.GpuConfig(memory_strategy="pinned").memory_strategy
    <MemoryStrategy.PINNED: 'pinned'>
    """

    __module__ = "numbamm"
    ON_DEMAND = "on_demand"  #: The pool grows as it is used.
    PRE_ALLOCATED = "pre_allocated"  #: All of `memory_pool_size` is reserved at once.
    UNIFIED = "unified"  #: Managed memory, but never more than the device has free.
    PINNED = "pinned"  #: On demand, with host transfers staged in page-locked memory.


class GraphOptimizationLevel(enum.IntEnum):
    """How far launches are merged. Each level includes those below it.

    Examples
    --------
    >>> import numbamm as nmm
    >>> nmm.GpuConfig().graph_optimization > nmm.GraphOptimizationLevel.BASIC
    True
    """

    __module__ = "numbamm"
    NONE = 0  #: Scale and bias are applied by a kernel of their own.
    BASIC = 1  #: They are fused into the product.
    EXTENDED = 2  #: Recorded steps replay as CUDA graphs.
    MAXIMUM = 3  #: Dense products' tiles are chosen by timing, and remembered.


class TensorDataType(enum.Enum):
    """What the tensor cores multiply. float32 can be narrowed only to `FP16` and `BF16`.

    Examples
    --------
    >>> import numbamm as nmm
    >>> nmm.TensorCoresConfig(data_type=nmm.TensorDataType.BF16).data_type.name
    'BF16'
    """

    __module__ = "numbamm"
    FP16 = "fp16"
    BF16 = "bf16"
    FP8 = "fp8"
    FP64 = "fp64"
    INT8 = "int8"
    INT4 = "int4"


@dataclass(frozen=True)
class TensorCoresConfig:
    """How dense products use the tensor cores.

    Parameters
    ----------
    enabled : bool
        If False, every dense product runs on the ordinary cores.
    data_type : TensorDataType
        What `GpuConfig.use_half_precision` narrows float32 to: `FP16` or `BF16`.
    tile_size : (m, n, k)
        Only kernels whose tile is a multiple of this are chosen. It must divide (128, 128, 64).
    mixed_precision : bool
        16-bit products are summed in float32. False is refused.
    loss_scale : float
        Accepted and unused: each row gets a scale of its own before it is narrowed.
    auto_mixed_precision : bool
        Narrow float32 only where it pays, as `min_matrix_size` says. If False, narrow at any size.
    min_matrix_size : int
        float32 products are narrowed only if M, N and K all reach this.

    Examples
    --------
    >>> import numbamm as nmm
    >>> nmm.TensorCoresConfig(data_type="fp8")
    Traceback (most recent call last):
    ValueError: TensorCoresConfig: data_type must be FP16 or BF16, got FP8
    """

    __module__ = "numbamm"
    enabled: bool = True
    data_type: TensorDataType = TensorDataType.FP16
    tile_size: tuple[int, int, int] = (16, 16, 16)
    mixed_precision: bool = True
    loss_scale: float = 65536.0
    auto_mixed_precision: bool = True
    min_matrix_size: int = 512

    def __post_init__(self) -> None:
        _normalise(self)
        call = "TensorCoresConfig"
        if self.data_type not in (TensorDataType.FP16, TensorDataType.BF16):
            raise ValueError(f"{call}: data_type must be FP16 or BF16, got {self.data_type.name}")
        if not self.mixed_precision:
            raise ValueError(f"{call}: mixed_precision must be True; sums are always in float32")
        if not 0 < real_number(call, "loss_scale", self.loss_scale) < math.inf:
            raise ValueError(
                f"{call}: loss_scale must be positive and finite, got {self.loss_scale}"
            )
        if not isinstance(self.tile_size, tuple | list) or len(self.tile_size) != 3:
            raise TypeError(f"{call}: tile_size must be (m, n, k), got {self.tile_size!r}")
        tile = tuple(integer_within(call, "tile_size", side, 1) for side in self.tile_size)
        if any(largest % side for largest, side in zip(LARGEST_TILE, tile, strict=True)):
            raise ValueError(f"{call}: tile_size must divide {LARGEST_TILE}, got {tile}")
        object.__setattr__(self, "tile_size", tile)


@dataclass(frozen=True)
class GpuConfig:
    """The settings of a `Gpu`. An enum may be given by its name, in any case.

    Parameters
    ----------
    device_id : int
        Which device, as CUDA numbers them.
    memory_pool_size : int, optional
        The most bytes that this `Gpu`'s pool may hold. Going over raises `MemoryError`.
    enable_memory_optimization : bool
        Keep freed blocks for reuse until memory is short, and send host operands that the pool
        has no room for in tiles. If False, freed blocks go back to the device after each call.
    batch_size : int
        How many rows of a host input are sent for each launch.
    use_half_precision : bool
        Narrow the float32 operands of `matmul` to 16 bits, for the tensor cores.
    enable_async : bool
        Use streams of this `Gpu`'s own, so that calls return early and copies overlap
        kernels. If False, each call waits.
    tensor_cores : TensorCoresConfig
    memory_strategy : MemoryStrategy
    dynamic_batching : bool
        Fit a batch to the free memory, and halve it if that runs out.
    graph_optimization : GraphOptimizationLevel

    Examples
    --------
    >>> import numbamm as nmm
    >>> nmm.GpuConfig(memory_pool_size=8 << 30, use_half_precision=True).batch_size
    1024
    """

    __module__ = "numbamm"
    device_id: int = 0
    memory_pool_size: int | None = None
    enable_memory_optimization: bool = True
    batch_size: int = 1024
    use_half_precision: bool = False
    enable_async: bool = True
    tensor_cores: TensorCoresConfig = field(default_factory=lambda: TensorCoresConfig())
    memory_strategy: MemoryStrategy = MemoryStrategy.ON_DEMAND
    dynamic_batching: bool = True
    graph_optimization: GraphOptimizationLevel = GraphOptimizationLevel.EXTENDED

    def __post_init__(self) -> None:
        _normalise(self)
        integer_within("GpuConfig", "batch_size", self.batch_size, 1)
        if self.memory_pool_size is not None:
            size = integer_within("GpuConfig", "memory_pool_size", self.memory_pool_size, 1, _MOST)
            object.__setattr__(self, "memory_pool_size", size)
        elif self.memory_strategy is MemoryStrategy.PRE_ALLOCATED:
            raise ValueError("GpuConfig: PRE_ALLOCATED needs a memory_pool_size to reserve")
        check_type("GpuConfig", "tensor_cores", self.tensor_cores, TensorCoresConfig)
        if self.use_half_precision and not self.tensor_cores.enabled:
            raise ValueError("GpuConfig: use_half_precision needs tensor_cores.enabled")


class MemoryStats(NamedTuple):
    """The bytes in a `Gpu`'s pool."""

    used: int  #: by arrays that are alive
    reserved: int  #: taken from the device, whether used or kept for reuse
    peak: int  #: the most that has been used at once
    limit: int | None


def _normalise(config: Any) -> None:
    """Check each field that is a flag, a count or an enum, and store it as its declared type."""
    call = type(config).__name__
    for entry in dataclasses.fields(config):
        name, kind, value = entry.name, entry.type, getattr(config, entry.name)
        if kind is bool:
            value = flag(call, name, value)
        elif kind is int:
            value = integer_within(call, name, value, 0, _MOST)
        elif isinstance(kind, enum.EnumType):
            value = _member(call, name, value, kind)
        object.__setattr__(config, name, value)


def _member(call: str, name: str, value: Any, kind: Any) -> Any:
    if isinstance(value, kind):
        return value
    if isinstance(value, str) and value.upper() in kind.__members__:
        return kind[value.upper()]
    error = ValueError if isinstance(value, str) else TypeError
    raise error(f"{call}: {name} must be one of {', '.join(kind.__members__)}, got {value!r}")
