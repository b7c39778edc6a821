"""An index that a converter has copied from the model that it read."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import numbamm as nmm

from .writers import assert_holds, assert_refused, write_shards


@pytest.fixture
def arrays(tmp_path):
    index, arrays = write_shards(tmp_path)
    gone = {name: f"model-0000{i}-of-00003.safetensors" for i, name in enumerate("abc", 1)}
    index.write_text(json.dumps({"weight_map": gone}))
    return arrays


def test_the_whole_set_beside_it_is_the_model(tmp_path, arrays):
    assert_holds(nmm.load(tmp_path), arrays)


def test_a_set_that_is_not_whole(tmp_path, arrays):
    (tmp_path / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match="00001-of-00003"):
        nmm.load(tmp_path)


@pytest.mark.parametrize("name", ["00001-of-00001", "00003-of-00003"], ids=["two sets", "download"])
def test_it_never_guesses_which_is_newer(tmp_path, arrays, name):
    save_file({"c": np.ones(1)}, tmp_path / f"model-{name}.safetensors")
    with pytest.raises(FileNotFoundError, match="00001-of-00003"):
        nmm.load(tmp_path)


def test_a_set_that_repeats_a_tensor(tmp_path, arrays):
    save_file(arrays, tmp_path / "model-00002-of-00002.safetensors")
    assert_refused(tmp_path, "repeat a tensor")
