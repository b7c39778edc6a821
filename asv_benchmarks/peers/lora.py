"""A step of PEFT's LoRA on SmolLM2-135M: over numbamm's nf4, bitsandbytes' and dense layers."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator
from pydoc_data.topics import topics

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from numbamm.torch import quantize_

from .timing import print_table, race

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NAMES = "numbamm", "with `untie`", "bitsandbytes", "dense"
LENGTHS = 64, 256
ATTENTIONS = "sdpa", "eager"


def bases(dtype: torch.dtype) -> dict[str, torch.nn.Module]:
    dense = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
    config = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
    )
    theirs = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype, quantization_config=config)
    ours = (quantize_(copy.deepcopy(dense), "nf4", untie=untie) for untie in (False, True))
    return dict(zip(NAMES, [*ours, theirs, dense], strict=True))


def trainer(base: torch.nn.Module) -> Callable[[torch.Tensor, str], float]:
    """What takes a step on some tokens, with one of `ATTENTIONS`, and gives their loss."""
    torch.manual_seed(0)
    config = peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"])
    model = peft.get_peft_model(base, config).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-3)

    def step(tokens: torch.Tensor, attention: str) -> float:
        base.config._attn_implementation = attention
        optimizer.zero_grad()
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def text(length: int) -> torch.Tensor:
    tokens = AutoTokenizer.from_pretrained(MODEL)(topics["objects"]).input_ids
    return torch.tensor([tokens[:length]])


def best_times(steps: dict[str, Callable[..., float]], length: int) -> list[float]:
    """Each one's time, with the attention that suits it."""
    pairs, tokens = itertools.product(steps, ATTENTIONS), text(length)
    runs = {name + kind: functools.partial(steps[name], tokens, kind) for name, kind in pairs}
    times = race(runs, rounds=3)
    return [min(times[name + kind] for kind in ATTENTIONS) for name in steps]


def _rows() -> Iterator[tuple[object, ...]]:
    for dtype in torch.float32, torch.bfloat16:
        steps = {name: trainer(base) for name, base in bases(dtype).items()}
        for length in LENGTHS:
            cells = (f"{time * 1e3:.0f}" for time in best_times(steps, length))
            yield str(dtype).removeprefix("torch."), length, *cells


def report() -> None:
    print_table(["dtype", "tokens", *(f"{name}, ms" for name in NAMES)], _rows())
