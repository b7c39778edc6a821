"""What the CPU alone has or does: threads, instruction sets, encoders, packets, `@njit` calls."""

from ..cpu.callers import native_call
from ..cpu.dense import is_supported as has_dense_kernel
from ..cpu.openmp import OpenMp
from ..cpu.pool import MAX_THREADS, set_thread_count, thread_count
from ..cpu.prange import raise_errors_from_prange
from ..cpu.quantize.encode import encode_panels, encoder_for
from ..cpu.quantize.survival import survival_sums
from ..cpu.selection.arrays import describe
from ..cpu.selection.elias_fano import read_bits, write_bits
from ..cpu.selection.segments import LONGEST_SEGMENT, select_segments
from ..cpu.selection.sparse import weighted_mean
from ..cpu.simd import isa
from ..cpu.simd.lowering import as_dtype
from ..cpu.target import CPU_NAME
