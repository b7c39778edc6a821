import pytest
import torch

import numbamm as nmm
from numbamm.torch import compress_gradients

from ..processes import finish, start_python


@pytest.mark.slow
def test_on_gloo_processes(tmp_path):
    store = (tmp_path / "store").as_uri()
    ranks = [
        start_python(f"from tests.torch.ranks import main; main({rank}, 2, {store!r})")
        for rank in range(2)
    ]
    try:
        assert [finish(rank) for rank in ranks] == ["passed\n"] * 2
    finally:
        for rank in ranks:
            with rank:
                rank.kill()


def test_the_model_must_be_ddp():
    with pytest.raises(TypeError, match="must be a DistributedDataParallel, got Linear"):
        compress_gradients(torch.nn.Linear(1, 1), nmm.GradientCompressionConfig())
