from collections.abc import Callable

from . import pool
from .plan import Plan


def Program(step: Callable[[], None]) -> Plan:
    calls = pool.caller.recording = []
    try:
        step()
    finally:
        pool.caller.recording = None
    jobs = [job for plan, arrays in calls for job in plan.on(*arrays)]
    return Plan(jobs, max(plan.work_bytes for plan, _ in calls))
