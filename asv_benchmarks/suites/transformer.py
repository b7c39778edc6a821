"""Time of the pieces of a decoder, and of sampling."""

import numpy as np

from numbamm import nn
from numbamm.moshi import LogitsProcessor


class Attention:
    params = ("float16", "int8", "float32"), (1, 64)
    param_names = "cache", "tokens"

    def setup(self, dtype: str, tokens: int) -> None:
        self.cache = nn.KVCache(8, 128, 3000, dtype)
        x = np.random.default_rng(0).standard_normal((3000, 8, 128), np.float32)
        nn.attention(x, x, x, self.cache)
        self.q, self.kv = np.tile(x[:tokens], (4, 1)), x[:tokens]
        self.time_attention()

    def time_attention(self, *_: object) -> None:
        nn.attention(self.q, self.kv, self.kv, self.cache)


class Rows:
    params = (1, 256)
    param_names = ("tokens",)

    def setup(self, tokens: int) -> None:
        self.x = np.random.default_rng(0).standard_normal((tokens, 4096), np.float32)
        for call in self.time_rms_norm, self.time_rope, self.time_swiglu:
            call()

    def time_rms_norm(self, *_: object) -> None:
        nn.rms_norm(self.x, self.x[0])

    def time_rope(self, *_: object) -> None:
        nn.rope(self.x.reshape(-1, 32, 128), 1000)

    def time_swiglu(self, *_: object) -> None:
        nn.swiglu(self.x)


class Sampling:
    params = (2048, 32000)
    param_names = ("vocabulary",)

    def setup(self, vocabulary: int) -> None:
        self.logits = np.random.default_rng(0).standard_normal(vocabulary, np.float32)
        self.sampler = LogitsProcessor(seed=0)
        self.time_sample()

    def time_sample(self, *_: object) -> None:
        self.sampler.sample(self.logits)
