"""The four functions within a user's `@njit` code: the bits and the errors of eager calls."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numba import njit
from numpy.testing import assert_array_equal

import numbamm as nmm
from numbamm.cpu import callers
from tests.device.test_cpu import reordered
from tests.processes import run_python


def same(compiled, *arguments):
    """Thrice: the first calls are eager ones, and only the last is surely not."""
    expected = compiled.py_func(*arguments)
    for _ in range(3):
        result = compiled(*arguments)
        pairs = zip(*(r if isinstance(r, tuple) else [r] for r in (result, expected)), strict=True)
        for got, wanted in pairs:
            assert_array_equal(got, wanted, strict=np.ndim(wanted) > 0)  # Numba widens a scalar


def fails_alike(compiled, *arguments):
    with pytest.raises((TypeError, ValueError, IndexError)) as eager:
        compiled.py_func(*arguments)
    for _ in range(2):
        with pytest.raises(eager.type):
            compiled(*arguments)


@njit(nogil=True)
def nearest(x, q, k):
    return nmm.top_k(nmm.qmatmul(x, q), k)


@njit
def rows_of_expert(x, q, expert, start, stop):
    part = q[expert][start:stop]
    return x @ part.T, nmm.dequantize(part)


@njit
def product(a, b):
    return nmm.matmul(a, b)


@pytest.mark.slow
def test_a_search_in_any_format_and_on_any_threads(rng, set_threads):
    w, x = rng.standard_normal((900, 1024)), rng.standard_normal((3, 1024), np.float32)
    q = nmm.quantize(w, "q8_0")
    for threads, weights in (2, q), (1, reordered(q, rng)), (3, nmm.quantize(w, "q4_0")[5:]):
        set_threads(threads)
        same(nearest, x, weights, 7)
    assert len(nearest.signatures) == 1
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda k: same(nearest, x, q, k), range(20)))


def test_a_repeated_call_stays_out_of_python(rng, monkeypatch):
    x, q = np.ones((1, 64), np.float32), nmm.quantize(rng.standard_normal((50, 64)), "q8_0")
    same(nearest, x, q, 3)
    other, expected = q[::-1], nmm.top_k(x @ q[::-1].T, 3)
    monkeypatch.setattr(callers, "_IN_PYTHON", {})
    assert_array_equal(nearest(x, other, 3), expected)


@pytest.mark.slow
def test_slices_of_more_shapes_than_a_table_holds(rng):
    q = nmm.quantize(rng.standard_normal((3, 41, 64)), "q8_0")
    x = rng.standard_normal(64, np.float32)
    for _ in range(300):
        same(rows_of_expert, x, q, int(rng.integers(-3, 3)), *rng.integers(-50, 50, 2).tolist())
    fails_alike(rows_of_expert, x, q, 3, 0, 1)


def test_errors_leave_later_calls_working():
    x, q = np.ones((2, 64), np.float32), nmm.quantize(np.ones((8, 64)), "q8_0")
    same(nearest, x, q, 8)
    for arguments in (x[:, :32].copy(), q, 1), (x, q, 9), (x, q, -1), (x, x, 1):
        fails_alike(nearest, *arguments)
    same(nearest, x, q, 8)
    assert not callers._state[1:, 0].any()


@pytest.mark.slow
def test_the_options_of_qmatmul(rng):
    @njit
    def layer(x, q, out, bias, scale, exact):
        return nmm.qmatmul(x, q, out, bias=bias, scale=scale, exact=exact).copy()

    @njit
    def in_place(x, q):
        x = x.copy()
        return nmm.matmul(x, q.T, x)

    q, bias = nmm.quantize(rng.standard_normal((64, 64)), "q8_0"), rng.standard_normal(64)
    x, out = rng.standard_normal((64, 5), np.float32).T, np.empty((5, 128), np.float32)
    for scale, exact, room in (0.5, False, out[:, ::2]), (2.0, True, out.reshape(10, 64)[:5]):
        same(layer, x, q, room, bias, scale, exact)
    fails_alike(layer, x, q, out[:, ::2], bias[1:], 0.5, False)
    fails_alike(layer, x, q, out[1:, ::2], bias, 0.5, False)
    same(in_place, x, q)
    same(njit(lambda g, q: g @ q[3:]), x[:, 3:], q)
    fails_alike(njit(lambda g, q: nmm.matmul(g, q, scale="2")), x, q)


def test_none_is_no_array_and_no_number():
    x, q = np.ones((2, 64), np.float32), nmm.quantize(np.ones((8, 64)), "q8_0")
    fails_alike(nearest, None, q, 1)
    fails_alike(njit(lambda a: nmm.top_k(a, 1)), None)
    fails_alike(njit(lambda a, k: nmm.top_k(a, k)), x, None)
    fails_alike(njit(lambda x, q, exact: nmm.qmatmul(x, q, exact=exact)), x, q, None)
    fails_alike(njit(lambda q, dtype: nmm.dequantize(q, dtype)), q, None)
    with pytest.raises(TypeError, match="a must be an array"):
        product(None, x)


@pytest.mark.parametrize("number", [2.0, 2, True, np.array(2.0), np.array(2)], ids=repr)
def test_a_number_is_an_array_with_no_axis(number):
    x, q = np.ones(64, np.float32), nmm.quantize(np.ones((8, 64)), "q8_0")
    for a, b in (number, x), (x, number), (number, q), (q, number):
        fails_alike(product, a, b)
    fails_alike(nearest, number, q, 1)
    fails_alike(njit(lambda x, q, bias: nmm.qmatmul(x, q, bias=bias)), x, q, number)
    fails_alike(njit(lambda a: nmm.top_k(a, 1)), number)


@pytest.mark.slow
def test_a_flattened_number_can_be_selected():
    same(njit(lambda a: nmm.top_k(a, 1, axis=None)), 2.0)


@pytest.mark.slow
def test_a_dtype_can_be_a_string():
    a, q = np.full((2, 70), 127, np.int8), nmm.quantize(np.ones((8, 64)), "q8_0")
    same(njit(lambda a: nmm.matmul(a, a.T, dtype="int32")), a)
    same(njit(lambda a: nmm.matmul(a, a.T, dtype="f4", scale=2)), a)
    same(njit(lambda q: nmm.dequantize(q, "float64")), q)
    fails_alike(njit(lambda a: nmm.matmul(a, a.T, dtype="int33")), a)
    fails_alike(njit(lambda q: nmm.dequantize(q, "int32")), q)
    fails_alike(njit(lambda q: nmm.dequantize(q, "float33")), q)


@pytest.mark.slow
def test_an_out_or_a_bias_of_the_wrong_kind():
    x, q = np.ones((2, 64), np.float32), nmm.quantize(np.ones((64, 64)), "q8_0")
    forward = njit(lambda x, q, out, bias: nmm.qmatmul(x, q, out, bias=bias))
    for out, bias in (x.astype(np.float64), None), (x[0].copy(), None), (None, x[:1]):
        fails_alike(forward, x, q, out, bias)
    fails_alike(njit(lambda g, q, out: nmm.matmul(g, q, out)), x, q, x.astype(np.float64))


@pytest.mark.slow
def test_a_quantized_array_times_columns(rng):
    q = nmm.quantize(rng.standard_normal((20, 64)), "q8_0")
    v = rng.standard_normal((2, 64, 3), np.float32)
    same(njit(lambda q, v: q @ v), q, v[0, :, 0])
    same(product, q, v)
    fails_alike(product, q, v[:, 1:].copy())
    into = njit(lambda q, v, out: nmm.matmul(q, v, out, scale=2.0).copy())
    same(into, q, v, np.empty((2, 20, 3), np.float32))
    fails_alike(into, q, v, np.empty((2, 3, 20), np.float32))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("a", "b"), [((5, 9), (9, 4)), ((9,), (9,)), ((2, 1, 5, 9), (3, 9, 4)), ((3, 5, 9), (9,))]
)
def test_matmul(rng, a, b):
    a, b = (rng.standard_normal(shape, np.float32) for shape in (a, b))
    same(product, a, b)
    same(product, a[..., :0].copy(), b[:0] if b.ndim == 1 else b[..., :0, :].copy())
    fails_alike(product, a[..., 1:].copy(), b)


@pytest.mark.slow
def test_the_options_of_matmul_and_top_k(rng):
    @njit
    def wide(a):
        return nmm.matmul(a, a.T, dtype=np.int32), nmm.top_k(a, 4, axis=None, mode="magnitude")[1]

    @njit
    def select(a, axis, mode):
        return nmm.top_k(a, 2, axis=axis, mode=mode, sorted=False)

    a = rng.integers(-128, 128, (6, 70), np.int8)
    same(wide, a)
    for axis, mode in (0, "smallest"), (1, "largest"):
        same(select, a, axis, mode)
    fails_alike(select, a, 2, "largest")
    with pytest.raises(ValueError, match="got 'best'"):
        select(a, 0, "best")


def test_an_array_comes_back_and_is_then_let_go(rng):
    q = nmm.quantize(rng.standard_normal((40, 64)), "q8_0")
    expected, storage = nmm.dequantize(q)[20:], weakref.ref(q._storage)
    same(nearest, np.ones((1, 64), np.float32), q, 1)
    part = njit(lambda q: q[3:])(q[17:])
    del q
    gc.collect()
    assert_array_equal(nmm.dequantize(part), expected)
    del part
    gc.collect()
    assert storage() is None


@pytest.mark.slow
def test_prange_and_a_cached_function_in_a_new_process(tmp_path):
    (tmp_path / "user.py").write_text(
        "import numba, numpy as np, numbamm as nmm\n"
        "@numba.njit(parallel=True, cache=True)\n"
        "def best(x, q, bad):\n"
        "    found = np.empty((len(x), 3), np.int64)\n"
        "    for i in numba.prange(len(x)):\n"
        "        found[i] = nmm.top_k(nmm.qmatmul(x[i, int(i == bad) :], q), 3)[1]\n"
        "    return found\n"
    )
    code = f"""
        import sys, numpy as np, numbamm as nmm
        sys.path.insert(0, {str(tmp_path)!r})
        from user import best
        x = np.random.default_rng(0).standard_normal((200, 1024), np.float32)
        q = nmm.quantize(np.tile(x, (9, 1)), "q8_0")
        print((best(x, q, -1) == nmm.top_k(x @ q.T, 3)[1]).all(), len(best.stats.cache_hits))
        for row in 0, 199, -1:  # on the calling thread, on another, and nowhere
            try:
                best(x, q, row)
            except ValueError as error:
                print("(..., 1024)" in str(error))
    """
    assert [run_python(code).split() for _ in range(2)] == [
        ["True", "0", "True", "True"],
        ["True", "1", "True", "True"],
    ]


@pytest.mark.slow
def test_an_error_in_prange_reaches_only_its_own_caller():
    """One function waits, with no fault of its own, while another thread's fails.

    Each also catches some errors, which must then stay caught.
    """
    code = """
        import time, numba, numpy as np, numbamm as nmm
        from concurrent.futures import ThreadPoolExecutor
        from numbamm.cpu.scheduler import words_at
        from numbamm.cpu.simd.system import atomic_load

        @numba.njit
        def score(x, weights):
            return (x @ weights[0].T)[0]

        @numba.njit
        def caught(x, weights):
            try:
                return score(x, weights)
            except Exception:
                return np.float32(0)

        @numba.njit(parallel=True, nogil=True)
        def total(x, q, bad, flags):
            result, weights = 0.0, (q,)
            for i in numba.prange(len(x)):
                result += score(x[i, int(i == bad) :], weights) + caught(x[i, 1:], weights)
            score(x[0, 0:], (q[1:],))  # a new shape, so it enters Python after any failure
            flags[0] = 1
            while not atomic_load(words_at(np.int64(flags.ctypes.data)) + 1):
                pass
            return result

        def outcome(bad, flags):
            try:
                return total(x, q, bad, flags)
            except ValueError:
                return "failed"

        x, q = np.ones((8, 64), np.float32), nmm.quantize(np.ones((2, 64)), "q4_0")
        print(outcome(0, np.ones(2, np.int64)), numba.threading_layer())
        if numba.threading_layer() != "workqueue":  # which aborts if two threads use it
            with ThreadPoolExecutor(1) as thread:
                waiting = thread.submit(outcome, -1, flags := np.zeros(2, np.int64))
                while not (flags[0] or waiting.done()):
                    time.sleep(0.01)
                print(*(outcome(row, np.ones(2, np.int64)) for row in (0, 7)))
                flags[1] = 1
                print(waiting.result())
    """
    alone, layer, *together = run_python(code, NUMBA_NUM_THREADS="2").split()
    assert alone == "failed"
    if layer == "workqueue":
        pytest.skip("Numba has no thread-safe threading layer here")
    assert together == ["failed", "failed", "512.0"]


@pytest.mark.slow
def test_a_parallel_function_that_is_none_of_ours_compiles_as_ever():
    code = """
        import math, numba, numpy as np, numbamm

        double = numba.vectorize(lambda x: 2 * x)

        @numba.njit(parallel=True)
        def total(x):
            result = 0.0
            for i in numba.prange(len(x)):
                result += double(math.sqrt(x[i]))
            with numba.objmode():
                print("total", end=" ")
            return result

        print(total(np.full(3, 4.0)), "PyThread_tss" in total.inspect_llvm(total.signatures[0]))
    """
    assert run_python(code) == "total 12.0 False\n"


@pytest.mark.slow
def test_the_graph_search_finds_the_true_neighbours():
    code = """
        import runpy, sys
        sys.argv = ["graph_search.py", "--vectors", "1000"]
        runpy.run_path("examples/graph_search.py", run_name="__main__")
    """
    recalls = [float(line.split()[-1]) for line in run_python(code).splitlines()]
    assert len(recalls) == 3
    assert recalls[0] == recalls[1] == recalls[2] > 0.95
