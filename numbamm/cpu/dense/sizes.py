"""The tuning numbers. Depths are in words: one element, or several narrow ones in 32 bits."""

from ..._memory import CACHE_LINE
from ..simd import isa

LINE = CACHE_LINE
CACHE_WAY = 4096  # rows that lie a multiple of this apart compete for one set of the first cache
_IS_WIDE = isa.vector_bytes == LINE  # AVX-512 is tuned on Zen 5, and the rest on Zen 3

# The packed product. A tile's sums fill the registers, a block of B stays in the second cache,
# and a block of A takes the rest of the thread's scratch.
TILE_ROWS, TILE_VECTORS = isa.shapes.dense_rows, isa.shapes.dense_vectors
BLOCK_DEPTH = {4: 512, 8: 256}  # by the size of a word
DEPTH_UNIT = 16  # steps are multiples of it: a panel of quantized rows, and a register of AMX
B_BLOCK_BYTES = isa.shapes.second_cache * 3 // 8
MOST_TILES_ACROSS = 64  # in a block of B
SHALLOW_BLOCK_ROWS = 128  # so few wait for B, which comes sooner in shallow, wide blocks
NARROW_BLOCK_ROWS = 32 * TILE_ROWS  # with one block of B, A is read once: keep it near
FETCHES_NEXT_BAND = _IS_WIDE  # of A; on Zen 3 that costs up to a quarter of the speed
UNPACKED_A_COLUMNS = 512  # a task up to so wide reads A where it lies
CROWDED_A_COLUMNS = 64  # the same, where A's alignment slows that reading
PACKING_COST = 12  # of a word, in multiply-adds
TRANSPOSED_LINES = 128  # read side by side from an operand whose lines are adjacent
MATRIX_ROWS = 32  # in a tile of the matrix unit, which is as wide

# A deep A times a narrow B is a packed product too, which reads A once, where it lies.
TALL_COLUMNS = range(isa.vector_bytes // 8 + 1, 129)
LEAST_TALL_DEPTH, MOST_TALL_DEPTH = 256, 4096
MOST_TALL_ROWS = 1024  # in a task

# The skinny products, which read B where it lies.
SKINNY_ROWS = 16
SKINNY_A_BYTES = 256 << 10
SKINNY_SUMS_BYTES = 256 << 10
DOT_ROWS, DOT_COLUMNS = 6 if _IS_WIDE else 3, 4
STREAMING_DOT_ROWS = DOT_ROWS if _IS_WIDE else 1  # so many keep up with memory
SWEEP_ROWS = 4  # in a tile: a band is so short that the next tile must start before this one ends
SWEEP_VECTORS = 2 if _IS_WIDE else TILE_VECTORS
WIDE_VECTORS = 4  # fewer rows than that leave registers for a wider tile
BAND = 8  # rows of B that are read side by side: as many as one set of a cache holds
IN_PLACE_SWEEP_DEPTH = 64  # up to this depth, sums are revisited too seldom to need the scratch
FETCH_AHEAD = 1024 if _IS_WIDE else 384  # bytes
FETCH_LEVEL = 1 if _IS_WIDE else 2  # the cache that gets them
# One row's sweep of a large B is cut in depth, so that a thread reads B's rows from end to end.
SLICED_BYTES = 4 << 20
LEAST_SLICE_DEPTH, MOST_SLICES = 256, 16

# The product with a `PackedMatrix`.
STREAMS = 4  # a core reads memory fastest from several far-apart places
STREAM_ROWS = (isa.registers - 1) // (STREAMS + 1)  # in a tile
STREAM_BLOCK_DEPTH = 128  # a block of weights stays in the first cache while rows pass over it
STREAM_TASK_ROWS = 96
STREAM_TASKS_PER_THREAD = 4

# Threads. Work is counted in multiply-adds.
READING_COST = 4  # of an element of B, however few rows use it
PRODUCT_COST = 1000  # of one product in a batch, however small
LEAST_DOT_COLUMNS = 256  # that pay for a task's packing of A
THREAD_WORK = 1 << 18  # pays for a thread
TASKS_PER_THREAD = 8  # where smaller tasks cost nothing
STRAGGLING = 0.1  # the part of a task by which the last thread is expected to be late
