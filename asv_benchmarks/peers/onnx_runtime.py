"""ONNX Runtime's MatMulNBits with int8 activations, on the weights of GGUF blocks."""

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

BITS = {"q4_0": 4, "q8_0": 8}  # the formats that are its own: centred codes, in groups of 32
_INT8_ACTIVATIONS = 4  # its `accuracy_level`


def _tensors(blocks: NDArray[np.uint8], bits: int) -> tuple[NDArray[np.uint8], NDArray[np.float32]]:
    blocks = blocks.reshape(len(blocks), -1, 2 + 4 * bits)
    scales, codes = blocks[..., :2].copy().view(np.float16), blocks[..., 2:]
    if bits == 4:  # ggml pairs a code with the one 16 later, and ONNX with the next
        codes = np.concatenate([codes & 15, codes >> 4], axis=-1)
        codes = codes[..., ::2] | codes[..., 1::2] << 4
    else:
        codes = codes ^ 128
    return codes, scales.astype(np.float32).reshape(len(blocks), -1)


class Matmul:
    """`x @ w.T` for several copies of the weights, as one graph."""

    def __init__(
        self,
        blocks: NDArray[np.uint8],
        copies: int,
        bits: int,
        x: NDArray[np.float32],
        threads: int,
    ) -> None:
        sizes = {"K": x.shape[1], "N": len(blocks), "bits": bits, "block_size": 32}
        nodes, weights, tensors = [], [], _tensors(blocks, bits)
        for copy in range(copies):
            names = f"codes{copy}", f"scales{copy}"
            # Each differs, or else ONNX Runtime could hold them once, within the caches.
            different = (np.roll(tensor, copy, axis=0) for tensor in tensors)
            weights += map(numpy_helper.from_array, different, names)
            options = {"domain": "com.microsoft", "accuracy_level": _INT8_ACTIVATIONS, **sizes}
            nodes.append(helper.make_node("MatMulNBits", ["x", *names], [f"y{copy}"], **options))
        source, *results = (
            helper.make_tensor_value_info(name, TensorProto.FLOAT, None)
            for name in ["x", *(node.output[0] for node in nodes)]
        )
        model = helper.make_model(
            helper.make_graph(nodes, "products", [source], results, weights),
            opset_imports=[helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)],
            ir_version=10,
        )
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = threads
        self._session = onnxruntime.InferenceSession(
            model.SerializeToString(), settings, ["CPUExecutionProvider"]
        )
        self._inputs = {"x": x}

    def __call__(self) -> None:
        self._results = self._session.run(None, self._inputs)

    def result(self) -> NDArray[np.float32]:
        return self._results[0]
