"""A transposed convolution of each channel alone."""

from numba import njit

from ..kernel import Task, kernel
from ..simd import Bytes, Floats
from ..transformer.rows import Rows


def upsample(window: Rows, taps: Rows, out: Rows) -> None:
    """Each pair of adjacent rows gives `stride` rows. `taps` is (2, stride, channels)."""
    _, stride, channels = taps.shape
    _upsample().run(len(window) - 1, window, taps, out, stride, channels)


@kernel
def _upsample() -> Task:
    @njit
    def task(
        row: int, _scratch: Bytes, x: Floats, taps: Floats, out: Floats, stride: int, channels: int
    ) -> None:
        earlier, later, span = x + row * channels, x + (row + 1) * channels, stride * channels
        for phase in range(stride):
            for channel in range(channels):
                i = phase * channels + channel
                out[row * span + i] = later[channel] * taps[i] + earlier[channel] * taps[span + i]

    return task
