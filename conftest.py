from pathlib import Path

import pytest

collect_ignore_glob = ["tests/*/fixtures/*"]  # their scripts import the makers' packages


@pytest.fixture(autouse=True, scope="session")
def _tiny_models_for_docstrings(doctest_namespace: dict[str, object]) -> None:
    """The real models take gigabytes, so examples run on random ones."""
    doctest_namespace["tiny_moshi"] = Path(__file__).parent / "tests/moshi/fixtures/moshi"
    doctest_namespace["tiny_llama"] = Path(__file__).parent / "tests/llm/fixtures/llama3"


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """Docstrings and fixtures can't carry marks."""
    for item in items:
        if "smollm" in getattr(item, "fixturenames", ()):
            item.add_marker("download")
        if isinstance(item, pytest.DoctestItem):
            if 'Mimi.load("kyutai/mimi"' in item.dtest.docstring:
                item.add_marker("download")
            if item.name.startswith("numbamm.torch"):
                item.add_marker("slow")
