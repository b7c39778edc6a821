"""The timing script's own code runs. Its clock and its peer are replaced, and nothing is timed."""

from types import SimpleNamespace

import pytest

from asv_benchmarks.peers import gpu as table
from asv_benchmarks.suites import gpu as suite

from .conftest import has_hardware


@pytest.mark.slow
def test_the_table_has_a_verdict_for_each_kernel_target(make_gpu):
    def one_millisecond(run, wait):
        wait()
        return 1e-3

    peer = SimpleNamespace(products=lambda *_: 1e-3, top_k=lambda *_: 4e-3)
    rows = [*table.kernel_rows(make_gpu(), peer, 32, 1000, one_millisecond)]
    verdicts = [verdict for *_, verdict in rows if verdict]
    one_row = ["3: met", "0.7: MISSED", "3: met", "0.7: met"]  # q4_k pads so short a row
    assert verdicts == [*one_row, "2: met", "2: met", "0.6: met", "3: met", "3: met"]


@pytest.mark.slow
def test_the_table_of_a_models_other_work(make_gpu, monkeypatch):
    def once(run, wait):
        run()
        wait()
        return 1e-5

    monkeypatch.setattr(suite, "HEADS", (4, 1, 8))
    peer = SimpleNamespace(attention=lambda *_: 2e-5, top_k=lambda *_: 2e-5)
    *rows, eager = table.step_rows(make_gpu(), peer, 3, 200, once)
    assert [speed[:4] for _, _, speed, _ in rows] == ["2.00"] * 3
    assert eager[-1] == "under 20 µs: met"


def test_asv_skips_the_suite_without_a_gpu():
    if has_hardware():
        pytest.skip("there is one")
    with pytest.raises(NotImplementedError):
        suite.Dense().setup("float16", 1)
