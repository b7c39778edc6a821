"""Time and peak memory of layers, adapters and mixtures of experts."""

import numpy as np
from numpy.typing import NDArray

import numbamm as nmm


def _normal(*shape: int) -> NDArray[np.float32]:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def _repeated(matrix: NDArray[np.float32], storage: str, *copies: int) -> nmm.Linear:
    """Copies of one matrix, so that setting up takes less memory than the work that is measured."""
    if storage not in nmm.FORMATS:
        return nmm.Linear(np.tile(matrix.astype(storage), (*copies, 1)))
    blocks = np.tile(nmm.quantize(matrix, storage).to_blocks(), (*copies, 1))
    return nmm.Linear(nmm.QuantizedArray.from_blocks(blocks, storage))


class Layers:
    params = ("float16", "q4_0"), (1, 64)
    param_names = "weights", "tokens"

    def setup(self, weights: str, tokens: int) -> None:
        self.layer = _repeated(_normal(256, 4096), weights, 16)
        self.lora = nmm.nn.LoraLinear(self.layer, _normal(16, 4096), _normal(4096, 16))
        self.x, self.ids = _normal(tokens, 4096), np.random.default_rng(0).choice(4096, tokens)
        self.lora.forward(self.x)
        self.layer.embedding(self.ids)

    def time_forward(self, *_: object) -> None:
        self.layer.forward(self.x)

    def peakmem_forward(self, *_: object) -> None:
        self.layer.forward(self.x)

    def time_lora_forward(self, *_: object) -> None:
        self.lora.forward(self.x)

    def time_embedding(self, *_: object) -> None:
        self.layer.embedding(self.ids)


class Merging:
    params = ("float16", "q4_0")
    param_names = ("weights",)

    def setup(self, weights: str) -> None:
        layer = _repeated(_normal(256, 2048), weights, 8)
        self.lora = nmm.nn.LoraLinear(layer, _normal(16, 2048), _normal(2048, 16))
        self.lora.merge()

    def time_merge(self, *_: object) -> None:
        self.lora.merge()

    def peakmem_merge(self, *_: object) -> None:
        self.lora.merge()


class Experts:
    params = ("q4_0", "q8_0"), (1, 16, 512)
    param_names = "format", "tokens"

    def setup(self, format: str, tokens: int) -> None:
        experts = _repeated(_normal(768, 2048), format, 64, 1).weight
        assert isinstance(experts, nmm.QuantizedArray)
        self.experts, self.x = experts, _normal(tokens, 2048)
        self.indices = _normal(tokens, 64).argsort()[:, :8]
        self.time_gather_qmatmul()

    def time_gather_qmatmul(self, *_: object) -> None:
        nmm.gather_qmatmul(self.x, self.experts, self.indices)

    def peakmem_gather_qmatmul(self, *_: object) -> None:
        nmm.gather_qmatmul(self.x, self.experts, self.indices)
