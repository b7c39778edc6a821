"""The Python in the docs runs, and prints what its comments say."""

import contextlib
import re

import pytest

from tests.gpu.conftest import some_gpu
from tests.processes import ROOT

PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in page.read_text("utf-8")
]


@pytest.mark.slow
@pytest.mark.download
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_prints_what_it_says(page, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
    try:
        with some_gpu() if "Gpu(" in code else contextlib.nullcontext():
            exec(code, {})
    except ConnectionError:
        pytest.skip("the page downloads a model, and there is no network")
    printed = iter(capsys.readouterr().out.splitlines())
    for promised in re.findall(r"^\s*print\(.*\)  # (.*)$", code, re.MULTILINE):
        assert promised in printed
