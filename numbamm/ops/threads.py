"""The number of threads that kernels use."""

from ..cpu import pool
from .arguments import integer


def get_num_threads() -> int:
    """The number of threads that a call may use, the caller's included.

    It starts as `NUMBAMM_NUM_THREADS`, or else as the number of CPUs that the process's affinity
    and cgroup quota allow.

    Examples
    --------
    >>> import numbamm as nmm
    >>> nmm.get_num_threads() >= 1
    True
    """
    return pool.thread_count()


def set_num_threads(n: int) -> None:
    """Set the number of threads, 1 to 1024, for the whole process. No result depends on it.

    Examples
    --------
    >>> import numbamm as nmm
    >>> before = nmm.get_num_threads()
    >>> nmm.set_num_threads(1)
    >>> nmm.get_num_threads()
    1
    >>> nmm.set_num_threads(before)
    """
    count = integer("set_num_threads", "n", n)
    if not 1 <= count <= pool.MAX_THREADS:
        raise ValueError(f"set_num_threads: n must be 1 to {pool.MAX_THREADS}, got {count}")
    pool.set_thread_count(count)
