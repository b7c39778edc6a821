"""Writing a model of quantized and dense tensors."""

import tempfile
from pathlib import Path

import numpy as np

import numbamm as nmm


class Save:
    params = ("gguf", "safetensors")
    param_names = ("container",)

    def setup(self, container: str) -> None:
        weights = np.random.default_rng(0).standard_normal((1024, 1024), np.float32)
        pair = weights, nmm.quantize(weights, "q4_0")
        self.tensors = {f"w{index}": pair[index % 2] for index in range(32)}
        self.folder = tempfile.TemporaryDirectory()
        self.path = Path(self.folder.name) / f"model.{container}"

    def teardown(self, container: str) -> None:
        self.folder.cleanup()

    def time_save(self, container: str) -> None:
        nmm.save(self.path, self.tensors)

    def peakmem_save(self, container: str) -> None:
        nmm.save(self.path, self.tensors)
