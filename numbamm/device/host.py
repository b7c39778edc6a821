"""What the CPU alone has or does: its threads, its instruction set and the encoders."""

from ..cpu.dense import is_supported as has_dense_kernel
from ..cpu.pool import MAX_THREADS, set_thread_count, thread_count
from ..cpu.quantize.encode import encode_panels, encoder_for
from ..cpu.simd import isa
from ..cpu.target import CPU_NAME

__all__ = [
    "CPU_NAME",
    "MAX_THREADS",
    "encode_panels",
    "encoder_for",
    "has_dense_kernel",
    "isa",
    "set_thread_count",
    "thread_count",
]
