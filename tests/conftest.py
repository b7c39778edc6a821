import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import numbamm as nmm

# No deadline: an example may be the one that compiles a kernel.
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def set_threads():
    """`set_num_threads`, undone after the test."""
    before = nmm.get_num_threads()
    yield nmm.set_num_threads
    nmm.set_num_threads(before)
