"""NVIDIA's ModelOpt: FP8, NVFP4, and models that mix the two."""

from functools import partial

import numpy as np

from ...ops.array import QuantizedArray
from ..settings import Settings
from .layers import FLOATS, Layer, Rule
from .repacking import stream_codes
from .small_floats import nvfp4, scaled_fp8

_FP8 = "FP8", "FP8_PER_CHANNEL_PER_TOKEN"
_NVFP4 = "NVFP4", "W4A16_NVFP4"
# The step that pads or swizzles an export for diffusers leaves these in the file's metadata. It
# records nothing of what it did, and swizzled scales often keep their shape.
_POSTPROCESSED = "quantization_config", "_quantization_metadata"


def rules(config: Settings) -> list[Rule]:
    config.choice("quant_algo", (*_FP8, *_NVFP4, "MIXED_PRECISION"))
    fp8 = Rule("_scale", ("",), partial(_fp8, config), lambda x: x.holds_codes(""), suffix="")
    return [nvfp4_rule(config), fp8]


def nvfp4_rule(config: Settings) -> Rule:
    read = partial(_nvfp4, config)
    return Rule("_scale_2", ("", "_scale"), read, lambda x: x.holds_codes(""), suffix="")


def _require(config: Settings, layer: Layer, algorithms: tuple[str, ...]) -> None:
    """A layer's tensors tell which it is, but its own entry in the config must not object."""
    own = config.section("quantized_layers").section(layer.stem.removesuffix(".weight"))
    own.choice("quant_algo", algorithms, algorithms[0])


def _fp8(config: Settings, layer: Layer) -> QuantizedArray:
    _require(config, layer, _FP8)
    return scaled_fp8(layer, "", "_scale", [])


def _nvfp4(config: Settings, layer: Layer) -> QuantizedArray:
    _require(config, layer, _NVFP4)
    for key in _POSTPROCESSED:
        if key in layer.stored.metadata:
            raise layer.refusal(
                f"the metadata key {key} marks a file whose weight_scale may be swizzled; export"
                " it without enable_swizzle_layout, padding, merging or layerwise metadata"
            )
    codes = stream_codes(layer.matrices("", (np.uint8,)), 4)
    return nvfp4(layer, codes, "_scale", layer.array("_scale_2", FLOATS).astype(np.float64))
