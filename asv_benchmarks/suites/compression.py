"""Time, peak memory and size of compressed gradients."""

import numbamm as nmm

from .selection_inputs import GRADIENTS


class Compression:
    params = tuple(GRADIENTS), (0.001, 0.01, 0.1)
    param_names = "data", "fraction"

    def setup(self, data: str, fraction: float) -> None:
        self.gradient = GRADIENTS[data](1 << 25)
        self.compressor = nmm.GradientCompressor(nmm.GradientCompressionConfig(True, fraction))
        self.packets = [self.compressor.compress(self.gradient, "w") for _ in range(4)]
        self.data = self.packets[0].to_bytes()
        nmm.average_gradients(self.packets)

    def time_compress_to_bytes(self, *_: object) -> None:
        self.compressor.compress(self.gradient, "w").to_bytes()

    def peakmem_compress_to_bytes(self, *_: object) -> None:
        self.compressor.compress(self.gradient, "w").to_bytes()

    def time_from_bytes(self, *_: object) -> None:
        nmm.CompressedGradient.from_bytes(self.data)

    def time_average(self, *_: object) -> None:
        nmm.average_gradients(self.packets)

    def track_bytes(self, *_: object) -> int:
        return len(self.data)
