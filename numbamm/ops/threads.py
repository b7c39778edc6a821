"""The number of threads that kernels use."""

from .._checks import integer_within
from ..device import host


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
    return host.thread_count()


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
    host.set_thread_count(integer_within("set_num_threads", "n", n, 1, host.MAX_THREADS))
