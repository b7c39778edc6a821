import os
import textwrap

import numpy as np
import pytest

import numbamm as nmm
from numbamm.cpu.cores import usable_cores
from tests.processes import run_python

SETUP = """
import os, threading, time
import numpy as np
import numbamm as nmm
rng = np.random.default_rng(0)
q = nmm.quantize(rng.standard_normal((512, 1024)), "q4_0")
x = rng.standard_normal((9, 1024), np.float32)
nmm.set_num_threads(1)
expected = nmm.qmatmul(x, q)
nmm.set_num_threads(3)

def is_right(calls=1):
    return all(np.array_equal(nmm.qmatmul(x, q), expected) for _ in range(calls))

def child_is_right(check=is_right):
    child = os.fork()
    if not child:
        os._exit(0 if check() else 1)
    return os.waitpid(child, 0)[1] == 0
"""
needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")


def run(code):
    return run_python(SETUP + textwrap.dedent(code)).split()


@pytest.mark.slow
def test_python_threads_call_at_once_while_the_pool_is_resized():
    assert (
        run("""
        results = []
        threads = [threading.Thread(target=lambda: results.append(is_right(500))) for _ in range(4)]
        for thread in threads:
            thread.start()
        for count in [1, 5, 2, 3] * 5:
            nmm.set_num_threads(count)
            time.sleep(0.005)
        for thread in threads:
            thread.join()
        print(*results)
    """)
        == ["True"] * 4
    )


def test_workers_take_part_and_wake_from_sleep_and_idle_for_free():
    worked, idle = run("""
        def others():
            return time.process_time() - time.thread_time()

        time.sleep(0.5)  # BLAS's workers spin after the import
        start = others()
        for pause in np.linspace(0, 6e-4, 300):  # around the moment at which workers fall asleep
            assert is_right()
            time.sleep(pause)
        time.sleep(0.5)
        before = others()
        time.sleep(0.5)
        print(before - start, others() - before)
    """)
    assert float(worked) > 1e-3
    assert float(idle) < 1e-3


@needs_fork
def test_a_fork_after_a_threaded_call():
    assert (
        run("""
        def has_own_workers():
            return is_right() and threading.active_count() == 3

        print(is_right(), child_is_right(has_own_workers), is_right())
    """)
        == ["True"] * 3
    )


@pytest.mark.slow
@needs_fork
def test_a_fork_during_calls_and_during_a_compilation(tmp_path):
    assert (
        run(f"""
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)  # Python's, about our own thread
        os.environ["NUMBAMM_CACHE_DIR"] = {str(tmp_path)!r}
        results, done = [], threading.Event()

        def keep_calling():
            while not done.is_set():
                results.append(is_right())

        def compile_more():
            return nmm.qmatmul(x.astype(np.float16), q).any()

        threads = [threading.Thread(target=work) for work in (keep_calling, compile_more)]
        for thread in threads:
            thread.start()
        time.sleep(0.05)
        results += [child_is_right(compile_more), *(child_is_right() for _ in range(20))]
        done.set()
        for thread in threads:
            thread.join()
        print(all(results), len(results) > 21)
    """)
        == ["True"] * 2
    )


def test_exit_with_calls_in_flight_and_calls_at_exit():
    assert run("""
        import atexit
        atexit.register(lambda: print(nmm.set_num_threads(4) or is_right()))
        threading.Thread(target=is_right, args=[10**9], daemon=True).start()
        time.sleep(0.05)
    """) == ["True"]


def test_the_caller_works_alone_if_no_thread_can_start():
    assert run("""
        def refuse(thread):
            raise RuntimeError("can't start new thread")

        threading.Thread.start = refuse
        print(is_right(3), threading.active_count())
    """) == ["True", "1"]


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "200000 100000\n"}, 2),
        ("0::/", {"cpu.max": "50000 100000\n"}, 1),
        ("0::/", {"cpu.max": "max 100000\n"}, 64),
        ("0::/", {"cpu.max": "9000000 100000\n"}, 64),
        ("0::/", {"cpu.max": "nonsense"}, 64),
        ("0::/not/mounted", {"cpu.max": "350000 100000"}, 3),
        ("0::/a/b", {"a/b/cpu.max": "800000 100000", "a/cpu.max": "400000 100000"}, 4),
        (
            "5:memory:/x\n4:cpu,cpuacct:/x",
            {
                "cpu,cpuacct/x/cpu.cfs_quota_us": "600000\n",
                "cpu,cpuacct/x/cpu.cfs_period_us": "100000\n",
            },
            6,
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
        ("", {}, 64),
    ],
)
def test_cgroup_quotas_cap_64_visible_cpus(tmp_path, monkeypatch, membership, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    contents = {"proc/self/cgroup": membership} | {
        f"sys/fs/cgroup/{k}": v for k, v in files.items()
    }
    for name, text in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == cores


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="no affinity")
def test_the_default_follows_affinity_or_the_environment():
    code = """
        import os, numbamm
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        print(numbamm.get_num_threads())
    """
    assert run_python(code, NUMBAMM_NUM_THREADS=None) == "1\n"
    assert run_python(code, NUMBAMM_NUM_THREADS=5) == "5\n"
    with pytest.raises(AssertionError, match="NUMBAMM_NUM_THREADS must be"):
        run_python(code, NUMBAMM_NUM_THREADS="many")


@pytest.mark.parametrize(
    ("count", "error"), [(0, ValueError), (1025, ValueError), (2.0, TypeError), (True, TypeError)]
)
def test_bad_thread_counts_change_nothing(count, error, set_threads):
    set_threads(np.int64(3))
    with pytest.raises(error, match="set_num_threads"):
        set_threads(count)
    assert nmm.get_num_threads() == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    "place", ["_find_and_load", "load_additional_registries", "lower_inst", "start"]
)
def test_ctrl_c_in_the_first_call_leaves_the_next_one_working(place, tmp_path):
    code = f"""
        import signal, sys, threading
        import numpy as np, numbamm as nmm

        def interrupt(frame, event, _):
            if event == "return" and frame.f_code.co_name == {place!r}:
                sys.setprofile(None)
                signal.raise_signal(signal.SIGINT)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        x = np.full((64, 1024), 20, np.float32)
        nmm.set_num_threads(3)
        sys.setprofile(interrupt)
        try:
            nmm.nn.swiglu(x)
        except KeyboardInterrupt:
            print("interrupted")
        print((nmm.nn.swiglu(x) == 400).all(), threading.active_count())
        nmm.set_num_threads(1)
        print(threading.active_count())
    """
    assert run_python(code, NUMBAMM_CACHE_DIR=tmp_path).split() == ["interrupted", "True", "3", "1"]
