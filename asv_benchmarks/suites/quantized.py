"""qmatmul, quantize and dequantize: time, peak memory and compile time."""

import pickle

import numpy as np

import numbamm as nmm

# Written out, since asv names a case by its place in the list. A list taken from the
# commit under test would set two different formats side by side under one name.
ENCODABLE = [
    *("q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q8_1", "q1_0", "q2_0", "tq1_0", "tq2_0"),
    *("q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "q8_k", "iq4_nl", "iq4_xs", "mxfp4", "nvfp4"),
    *("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s"),
    *("affine", "hqq", "nf4", "fp4", "fp8"),
]
SIZE = 4096


def _gaussian(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def _weights(name: str) -> nmm.QuantizedArray:
    """Repeated rows, so that making them needs no more memory than holding them."""
    return _rows(name)[np.arange(SIZE) % 16]


def _rows(name: str) -> nmm.QuantizedArray:
    """Sixteen rows, also on a commit that reads the format and cannot encode it."""
    if nmm.FORMATS[name].can_quantize:
        return nmm.quantize(_gaussian(16, SIZE), name)
    return _random_rows(name)


def _skip_without_encoder(name: str) -> None:
    if not nmm.FORMATS[name].can_quantize:
        raise NotImplementedError(f"this commit cannot encode {name}")


def _random_rows(name: str) -> nmm.QuantizedArray:
    """Of random blocks, less those whose scales make the weights NaN, tiny or huge."""
    format = nmm.FORMATS[name]
    pool = np.random.default_rng(0).integers(0, 256, (4096, format.block_bytes), np.uint8)
    peaks = abs(nmm.dequantize(nmm.QuantizedArray.from_blocks(pool, name))).max(axis=1)
    blocks = pool[(peaks > 0.1) & (peaks < 1000)][: 16 * SIZE // format.block_size]
    return nmm.QuantizedArray.from_blocks(blocks.reshape(16, -1), name)


class Qmatmul:
    params = (ENCODABLE, [1, 8, 256])
    param_names = ("format", "rows")

    def setup(self, name: str, rows: int) -> None:
        # A few rows are bound by memory, so they go through more weights than a cache holds.
        self.weights = [_weights(name) for _ in range(12 if rows <= 8 else 1)]
        self.x = _gaussian(rows, SIZE)
        nmm.qmatmul(self.x, self.weights[0])

    def time_qmatmul(self, name: str, rows: int) -> None:
        for q in self.weights:
            nmm.qmatmul(self.x, q)


class ModelShapes:
    """A small model's matrices, and x with as many outliers as a trained model's."""

    params = (["q4_0", "q5_0", "q4_k", "q6_k", "q8_0"], [(2560, 960), (960, 2560)], [8, 512])
    param_names = ("format", "shape", "rows")

    def setup(self, name: str, shape: tuple[int, int], rows: int) -> None:
        self.q, self.x = nmm.quantize(_gaussian(*shape), name), _gaussian(rows, shape[1])
        self.x[np.random.default_rng(1).random(self.x.shape) < 1 / 4000] = 25
        nmm.qmatmul(self.x, self.q)

    def time_qmatmul(self, name: str, shape: tuple[int, int], rows: int) -> None:
        nmm.qmatmul(self.x, self.q)


class Outlier:
    """The error that one huge activation causes, where it faces a column of zeros."""

    params = (["q4_0", "q6_k", "q8_0"],)
    param_names = ("format",)
    unit = "NMSE"

    def track_error(self, name: str) -> float:
        w, x = np.split(_gaussian(264, SIZE), [256])
        w[:, 5], x[:, 5] = 0, 2000
        q = nmm.quantize(w, name)
        exact = nmm.qmatmul(x, q, exact=True)
        return float(np.square(nmm.qmatmul(x, q) - exact).sum() / np.square(exact).sum())


class OneMatrix:
    params = (ENCODABLE, [1, 256], [False, True])
    param_names = ("format", "rows", "exact")

    def setup(self, name: str, rows: int, exact: bool) -> None:
        self.q, self.x = _weights(name), _gaussian(rows, SIZE)
        nmm.qmatmul(self.x, self.q, exact=exact)

    def time_qmatmul(self, name: str, rows: int, exact: bool) -> None:
        nmm.qmatmul(self.x, self.q, exact=exact)

    peakmem_qmatmul = time_qmatmul


class SmallCall:
    def setup(self) -> None:
        self.q, self.x = nmm.quantize(_gaussian(64, 256), "q4_k"), _gaussian(256)
        nmm.qmatmul(self.x, self.q)

    def time_qmatmul(self) -> None:
        nmm.qmatmul(self.x, self.q)


class Codec:
    params = ENCODABLE
    param_names = ("format",)

    def setup(self, name: str) -> None:
        _skip_without_encoder(name)
        self.w = _gaussian(512, SIZE)
        self.q = nmm.quantize(self.w, name)
        nmm.dequantize(self.q)

    def time_quantize(self, name: str) -> None:
        nmm.quantize(self.w, name)

    peakmem_quantize = time_quantize

    def time_dequantize(self, name: str) -> None:
        nmm.dequantize(self.q)


class FirstCall:
    """A new process's first product, with an empty kernel cache and with a full one."""

    params = (ENCODABLE, ["cold", "warm"])
    param_names = ("format", "cache")
    repeat = 2

    def setup(self, name: str, cache: str) -> None:
        _skip_without_encoder(name)

    def timeraw_first_qmatmul(self, name: str, cache: str) -> tuple[str, str]:
        # A pickle carries any format's blocks, and opening it compiles nothing.
        # It goes as hex, since asv would undo a backslash.
        blocks = pickle.dumps(nmm.quantize(_gaussian(16, 256), name)).hex()
        call = (
            "import pickle, numpy as np, numbamm as nmm;"
            f"nmm.qmatmul(np.ones(256, np.float32), pickle.loads(bytes.fromhex({blocks!r})))"
        )
        setup = f"""
            import os, subprocess, sys, tempfile
            folder = tempfile.TemporaryDirectory()
            os.environ["NUMBAMM_CACHE_DIR"] = folder.name
            import numbamm
            if {cache == "warm"}:
                subprocess.run([sys.executable, "-c", {call!r}], check=True)
        """
        return call, setup
