"""Running code in a fresh interpreter."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parent.parent


def start_python(code, *, cwd=ROOT, **environment):
    """numbamm is imported from `cwd`. A variable that is None is unset."""
    variables = {**os.environ, "PYTHONPATH": cwd, **environment}
    return subprocess.Popen(
        [sys.executable, "-W", "error", "-c", textwrap.dedent(code)],
        cwd=cwd,
        env={name: str(value) for name, value in variables.items() if value is not None},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    """The output of a process, which must succeed."""
    try:
        output, errors = process.communicate(timeout=600)
    finally:
        process.kill()
    assert process.returncode == 0, output + errors
    return output


def run_python(code, **options):
    return finish(start_python(code, **options))
