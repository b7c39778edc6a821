import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import numbamm as nmm

ROOT = Path(__file__).parents[2]


def run_ranks(count, *arguments):
    """The output of Python on `count` ranks of this host. A hang is a failure."""
    mpiexec = shutil.which("mpiexec", path=sysconfig.get_path("scripts")) or shutil.which("mpiexec")
    assert mpiexec, "these tests need mpiexec, which the test extra installs"
    python = sys.executable, "-W", "error", "-m", "mpi4py"  # which aborts all ranks if one raises
    settings = {"MPIEXEC_TIMEOUT": "200", "NUMBAMM_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
    result = subprocess.run(
        [mpiexec, "-n", str(count), *python, *arguments],
        env=os.environ | settings,
        cwd=ROOT,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=220,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.slow
@pytest.mark.parametrize("count", [2, 4])
def test_allreduce(count):
    assert f"{count} ranks passed" in run_ranks(count, "-m", "tests.compression.ranks")


def test_comm_must_be_a_communicator():
    with pytest.raises(TypeError, match="mpi4py intracommunicator, got NoneType"):
        nmm.GradientCompressor(nmm.GradientCompressionConfig()).allreduce([1.0], None)


@pytest.mark.slow
def test_training_at_one_percent_is_within_a_point_of_dense():
    output = run_ranks(2, "examples/train_digits.py", "--fractions", "0.01")
    rows = re.findall(r"^\| (.+?) \| ([\d.]+)% \| ([\d.]+) \|$", output, re.MULTILINE)
    accuracy = {name: float(percent) for name, percent, _ in rows}
    megabytes = {name: float(sent) for name, _, sent in rows}
    assert accuracy["dense"] > 95
    assert accuracy["1% with error feedback"] >= accuracy["dense"] - 1
    assert megabytes["1% with error feedback"] < megabytes["dense"] / 50
