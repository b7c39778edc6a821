import functools

import pytest

import numbamm as nmm
from numbamm.llm import LanguageModel

from .cases import FIXTURES, SMOLLM


@pytest.fixture(scope="session")
def load():
    """Each fixture's model, loaded once."""
    return functools.cache(lambda path, **options: LanguageModel.load(FIXTURES / path, **options))


@pytest.fixture(scope="session")
def smollm():
    try:
        nmm.load(SMOLLM)
    except ConnectionError:
        pytest.skip("there is no network, and the model is not in the cache")
    return SMOLLM
