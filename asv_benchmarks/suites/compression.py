"""Time, peak memory and size of compressed gradients."""

import numbamm as nmm

from .selection_inputs import GRADIENTS, gaussian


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


class ManyTensors:
    params = (100, 4096)
    param_names = ("size",)

    def setup(self, size: int) -> None:
        rows = gaussian(1000 * size).reshape(1000, size)
        self.gradients = {f"layers.{number}.weight": row.copy() for number, row in enumerate(rows)}
        self.compressor = nmm.GradientCompressor(nmm.GradientCompressionConfig(True, 0.01))
        self.data = nmm.gradients_to_bytes(self.compressor.compress(self.gradients))
        self.time_read_and_average()

    def time_compress_to_bytes(self, *_: object) -> None:
        nmm.gradients_to_bytes(self.compressor.compress(self.gradients))

    def time_read_and_average(self, *_: object) -> None:
        nmm.average_gradients([nmm.gradients_from_bytes(self.data)])

    def track_bytes(self, *_: object) -> int:
        return len(self.data)
