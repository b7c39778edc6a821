"""What rounding x costs on a trained model's activations, beside what the weights' format costs."""

from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
import transformers

import numbamm as nmm

from .timing import print_table

MODELS = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
FORMATS = "q4_0", "q4_k", "q5_k", "q6_k"
_TOKENS = 256


def _log_probabilities(model: Any, tokens: Any, replace: Any) -> Any:
    """Run the model, with `replace(layer, x, y)` for the result of each of its layers' matrices."""

    def hook(layer: Any, inputs: Any, result: Any) -> Any:
        return torch.from_numpy(replace(layer, inputs[0].numpy(), result.numpy()))

    hooks = [layer.register_forward_hook(hook) for layer in _matrices(model)]
    with torch.no_grad():
        logits = model(tokens).logits[0]
    for each in hooks:
        each.remove()
    return logits.log_softmax(-1)


def _matrices(model: Any) -> list[Any]:
    return [layer for layer in model.model.modules() if isinstance(layer, torch.nn.Linear)]


def _line(model: Any, tokens: Any, name: str) -> list[str]:
    weights = {each: nmm.quantize(each.weight.detach().numpy(), name) for each in _matrices(model)}
    ratios, errors = [], []

    def measure(layer: Any, x: Any, y: Any) -> Any:
        # The first token's activations are so large that they would drown all the others'.
        rounded, exact = (nmm.qmatmul(x[0, 1:], weights[layer], exact=e) for e in (False, True))
        loss = np.square(rounded - exact).sum()
        ratios.append(loss / np.square(exact - y[0, 1:]).sum())
        errors.append(loss / np.square(exact).sum())
        return y

    def divergence(exact: bool) -> str:
        found = _log_probabilities(
            model, tokens, lambda layer, x, _: nmm.qmatmul(x, weights[layer], exact=exact)
        )
        return f"{(base.exp() * (base - found)).sum(-1).mean():.4f}"

    base = _log_probabilities(model, tokens, measure)
    shares = f"{np.median(ratios):.2f}; {max(ratios):.2f}"
    return [name, f"{np.median(errors):.0e}", shares, divergence(False), divergence(True)]


def report() -> None:
    for source in MODELS:
        model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(source)
        text = " ".join(topics["execmodel"].split())  # from Python's manual
        tokens = tokenizer(text, return_tensors="pt").input_ids[:, :_TOKENS]
        header = source, "median NMSE", "x's error / weights': median; worst", "KL", "exact KL"
        print_table(header, (_line(model, tokens, name) for name in FORMATS))
