"""Finding the weights that a model stores as (K, N), where most store (N, K)."""

import re
from collections.abc import Mapping

_CONV1D = re.compile(r"(.*\.)?(?P<role>c_attn|q_attn|c_proj|c_fc)\.weight", re.S)


def transposed_weights(shapes: Mapping[str, tuple[int, ...]]) -> set[str]:
    """The names whose last axis is the output's. A square shape can't say, so its neighbours do."""
    matrices = {name: shape for name, shape in shapes.items() if len(shape) >= 2}
    found = {name for name in matrices if name.endswith((".kernel", "/kernel"))}  # Flax, Keras

    # GPT-2's Conv1D layers. Its successors keep the names for ordinary ones, but `c_attn` and
    # `c_fc` always have more outputs than inputs.
    roles = {name: match["role"] for name in matrices if (match := _CONV1D.fullmatch(name))}
    widening = [shapes[name] for name, role in roles.items() if role in ("c_attn", "c_fc")]
    if any(shape[-2] < shape[-1] for shape in widening):
        found |= roles.keys()

    for name, shape in matrices.items():
        if name.endswith(".weight") and len(shape) == 2 and shape[0] != shape[1]:
            if shapes.get(name.removesuffix("weight") + "bias") == shape[1:]:
                found.add(name)
        elif name.endswith(".gate_up_proj"):  # the fused experts of gpt-oss and Llama 4
            down = name.removesuffix("gate_up_proj") + "down_proj"
            if shapes.get(down) == (*shape[:-2], shape[-1] // 2, shape[-2]):
                found |= {name, down}
    return found
