"""Writing and opening a model of quantized and dense tensors."""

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


class Load:
    """Opening a file, and repacking each quantized tensor for its first product."""

    params, param_names, teardown = Save.params, Save.param_names, Save.teardown

    def setup(self, container: str) -> None:
        self.x = np.ones(1024, np.float32)
        q = nmm.quantize(np.ones((1024, 1024), np.float32), "q4_0")
        nmm.qmatmul(self.x, q)
        self.folder = tempfile.TemporaryDirectory()
        self.path = Path(self.folder.name) / f"model.{container}"
        nmm.save(self.path, {f"w{index}": q for index in range(64)})

    def time_open(self, container: str) -> None:
        nmm.load(self.path)

    def time_first_products(self, container: str) -> None:
        for q in nmm.load(self.path).values():
            nmm.qmatmul(self.x, q)

    peakmem_first_products = time_first_products
