"""Time and peak memory of the Mimi codec, with the trained weights."""

import numpy as np

from numbamm.moshi import Mimi

_WINDOW_FRAMES = 125


def _load(codebooks: int) -> Mimi:
    try:
        return Mimi.load("kyutai/mimi", codebooks)
    except ConnectionError:
        raise NotImplementedError("no network, so asv skips this") from None


class Codec:
    params = (8, 32)
    param_names = ("codebooks",)
    timeout = 300

    def setup(self, codebooks: int) -> None:
        self.mimi = _load(codebooks)
        self.stream, size = self.mimi.stream(), self.mimi.frame_size
        self.clip = np.random.default_rng(0).standard_normal(_WINDOW_FRAMES * size, np.float32) / 10
        codes = self.stream.encode_step(self.clip)  # fills the attention windows
        self.stream.decode_step(codes)
        self.frame, self.codes = self.clip[:size], codes[:, 0]
        self.time_frame_both_ways()

    def time_encode_frame(self, *_: object) -> None:
        self.stream.encode_step(self.frame)

    def time_decode_frame(self, *_: object) -> None:
        self.stream.decode_step(self.codes)

    def time_frame_both_ways(self, *_: object) -> None:
        self.stream.decode_step(self.stream.encode_step(self.frame))

    def time_ten_seconds_both_ways(self, *_: object) -> None:
        self.mimi.decode(self.mimi.encode(self.clip))

    def peakmem_ten_seconds_both_ways(self, *_: object) -> None:
        self.time_ten_seconds_both_ways()

    def time_load(self, codebooks: int) -> None:
        _load(codebooks)
