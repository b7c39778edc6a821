import re
from pathlib import Path


def test_the_manual_prints_what_it_says(capsys):
    text = (Path(__file__).parents[2] / "docs" / "layers.md").read_text(encoding="utf-8")
    code = "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))
    exec(code, {})
    promised = re.findall(r"^print\(.*\)  # (.*)$", code, re.MULTILINE)
    assert promised
    assert capsys.readouterr().out.splitlines() == promised
