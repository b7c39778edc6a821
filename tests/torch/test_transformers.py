"""Tiny random models of transformers and PEFT, against their dense selves."""

import copy

import pytest
import torch
from torch.testing import assert_close

from numbamm.torch import Linear, quantize_

from .test_linear import rounded_like

pytestmark = pytest.mark.slow
TOKENS = torch.arange(12).reshape(2, 6)


def tiny(kind):
    import transformers

    torch.manual_seed(0)
    if kind == "t5":
        sizes = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2}
        config = transformers.T5Config(vocab_size=50, decoder_start_token_id=0, **sizes)
        return transformers.T5ForConditionalGeneration(config).eval()
    config = transformers.GPT2Config(vocab_size=50, n_embd=32, n_layer=1, n_head=2)
    return transformers.GPT2LMHeadModel(config).eval()


@pytest.mark.parametrize(("kind", "swapped"), [("gpt2", 4), ("t5", 16)])
def test_the_logits_and_the_state(kind, swapped):
    model = tiny(kind)
    ours = quantize_(copy.deepcopy(model), "q4_0", exact=True)
    assert sum(isinstance(layer, Linear) for layer in ours.modules()) == swapped
    logits = ours(TOKENS, labels=TOKENS).logits
    assert_close(logits, rounded_like(model, ours)(TOKENS, labels=TOKENS).logits)
    for parameter in model.parameters():
        parameter.data.normal_()
    quantize_(model, "q4_0", exact=True).load_state_dict(ours.state_dict())
    assert torch.equal(model(TOKENS, labels=TOKENS).logits, logits)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("adapt_first", [False, True])
def test_lora_trains_over_it(adapt_first):
    import peft

    def adapted(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(r=2, target_modules=["c_attn", "c_fc"], init_lora_weights=False)
        return peft.get_peft_model(model, config).eval()

    if adapt_first:
        ours = quantize_(adapted(tiny("gpt2")), "q4_0", exact=True)
    else:
        ours = adapted(quantize_(tiny("gpt2"), "q4_0", exact=True))
    gradients = []
    for model in ours, rounded_like(adapted(tiny("gpt2")), ours):
        model(TOKENS, labels=TOKENS).loss.backward()
        gradients.append({name: p.grad for name, p in model.named_parameters() if p.requires_grad})
    assert len(gradients[0]) == 4
    assert_close(*gradients)
    with pytest.raises(RuntimeError, match="load it onto the dense model"):
        ours.merge_and_unload()


def test_the_head_that_peft_trains_stays_dense():
    import peft
    import transformers

    model = quantize_(transformers.GPT2ForSequenceClassification(tiny("gpt2").config), "q4_0")
    config = peft.LoraConfig("SEQ_CLS", r=2, target_modules=["c_attn"])
    model = peft.get_peft_model(model, config)
    model(TOKENS[:1], labels=torch.tensor([1])).loss.backward()
    assert model.score.modules_to_save.default.weight.grad.any()


@pytest.mark.parametrize(("saved", "skip"), [("c_fc", "*.c_fc"), ("mlp", "*.mlp.*")])
def test_peft_is_never_left_to_train_a_quantized_weight(saved, skip):
    import peft

    config = peft.LoraConfig(r=2, target_modules=["c_attn"], modules_to_save=[saved])
    with pytest.raises(RuntimeError, match=r"PEFT is to train .*c_fc.* skip="):
        peft.get_peft_model(quantize_(tiny("gpt2"), "q4_0"), config)
    model = peft.get_peft_model(quantize_(tiny("gpt2"), "q4_0", skip=[skip]), config)
    model(TOKENS, labels=TOKENS).loss.backward()
    trained = [p for name, p in model.named_parameters() if ".modules_to_save." in name]
    assert any(p.ndim == 2 and p.grad.any() for p in trained)
