"""Language models on the GPU, against transformers and against the CPU."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose

from numbamm.llm import LanguageModel
from tests.llm.cases import FIXTURES, TOKENS, expected

from .conftest import has_hardware

COUNT = 38 if has_hardware() else 2


@pytest.mark.slow
@pytest.mark.parametrize("path", ["llama2/converted.gguf", "qwen3_moe", "gemma3"])
def test_a_prompt_and_a_step_of_two_give_transformers_logits(path, make_gpu):
    model = LanguageModel.load(FIXTURES / path, gpu=make_gpu())
    sequence, want = model.start(), expected(path.split("/")[0])["logits"]
    got = sequence.feed(TOKENS[:COUNT], all_logits=True)
    both = model.step([copy.deepcopy(sequence), model.start()], [TOKENS[COUNT], TOKENS[0]])
    assert_allclose(np.vstack([got, both])[:, ::8], want[[*range(COUNT + 1), 0]], rtol=0, atol=1e-3)


@pytest.mark.slow
def test_a_quantized_model_with_a_tied_head_generates_what_the_cpu_does(make_gpu, launched):
    path, options = FIXTURES / "llama3/quantized.gguf", {"exact": True, "cache_dtype": np.float32}
    want = LanguageModel.load(path, **options).generate(TOKENS[:2], COUNT)
    assert not launched
    assert LanguageModel.load(path, gpu=make_gpu(), **options).generate(TOKENS[:2], COUNT) == want
    assert launched
