"""The CPU's comparison with Kyutai's code, on the GPU's backend."""

import numpy as np
import pytest

import numbamm as nmm
from numbamm.moshi import GenerateConfig, LogitsProcessor, MoshiGenState, MoshiLm
from tests.moshi.cases import FIXTURES, check_against_kyutai, converse, expected

from .conftest import has_hardware

Level = nmm.GraphOptimizationLevel


def steps(interpreted):
    return 40 if has_hardware() else interpreted


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "count"), [("mlx-q4", 10), ("stt", 2), ("hibiki-guided", 2), ("grouped", 3)]
)
def test_every_model_type(name, count, make_gpu):
    """The first goes past the wrap of its ring."""
    check_against_kyutai(name, steps=steps(count), gpu=make_gpu())


@pytest.mark.slow
@pytest.mark.parametrize("cache_dtype", ["float16", "int8"])
def test_rounded_activations_and_a_narrow_cache_stay_close(cache_dtype, make_gpu, launched):
    options = {"exact": False, "atol": 0.2, "cache_dtype": cache_dtype}
    check_against_kyutai("mlx-q4", steps=steps(3), gpu=make_gpu(), **options)
    assert any("multiply_few" in name for name in launched)


@pytest.mark.parametrize("level", [Level.NONE, Level.BASIC])
def test_lower_levels_of_graph_optimization(level, make_gpu, launched):
    check_against_kyutai("mlx-q4", steps=2, gpu=make_gpu(graph_optimization=level))
    assert any("add_splits" in name for name in launched) == (level == Level.NONE)


def test_a_model_on_the_cpu_stays_there_inside_a_block(gpu, launched):
    check_against_kyutai("stt", steps=3)
    assert not launched


def test_a_step_is_one_graph_and_allocates_nothing(world, make_gpu, launched):
    gpu = make_gpu()
    lm, heard = MoshiLm.load(FIXTURES / "moshi/mlx.q4.safetensors", gpu=gpu), expected("moshi")
    config, greedy = GenerateConfig.for_model(lm), LogitsProcessor(temperature=0)
    state = MoshiGenState(None, greedy, greedy, config)
    converse(lm, state, heard["heard"][:1])
    memory = gpu.memory_stats()
    launched.clear()
    world.log.clear()
    converse(lm, state, heard["heard"][1:2])
    graphs = sum(event[0] == "graph" for event in world.log)
    assert graphs == 1
    assert not launched
    assert gpu.memory_stats() == memory
    assert np.isfinite(state.last_text_logits()).all()
