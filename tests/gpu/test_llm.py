"""Language models on the GPU, against transformers' logits."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from numbamm.llm import LanguageModel
from tests.llm.cases import FAMILIES, FIXTURES, TOKENS, expected

from .conftest import has_hardware


@pytest.mark.parametrize("name", FAMILIES if has_hardware() else ["qwen3_moe"])
def test_logits_are_those_of_transformers(name, make_gpu):
    count = len(TOKENS) if has_hardware() else 5
    sequence = LanguageModel.load(FIXTURES / name, gpu=make_gpu()).start(context=64)
    prompt = sequence.feed(TOKENS[: count - 1], all_logits=True)
    logits = np.vstack([prompt, sequence.feed(TOKENS[count - 1 : count])])
    assert_allclose(logits[:, ::8], expected(name)["logits"][:count], rtol=0, atol=2e-2)


def test_a_step_is_one_graph_and_one_trip_to_the_host(world, make_gpu):
    sequence = LanguageModel.load(FIXTURES / "llama3", gpu=make_gpu()).start(context=8)
    sequence.feed(TOKENS[:1])
    world.log.clear()
    sequence.feed(TOKENS[1:2])
    assert [kind for kind, *_ in world.log if kind != "upload"] == ["graph", "download", "wait"]
