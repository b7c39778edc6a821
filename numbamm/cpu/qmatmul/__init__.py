"""Products with quantized weights: `rounded` on int8 activations, and `exact` on floats."""

import functools

from ..copies import plan_permutation
from ..plan import Plan, Workspace, arguments
from .exact import plan_exact
from .product import Product
from .rounded import plan_rounded

__all__ = ["Product", "plan_product"]


@functools.lru_cache(1024)
def plan_product(product: Product, exact: bool, has_order: bool) -> Plan:
    """A plan of (panels, order, x, bias, out). `order` is `Storage.order`."""
    plan = (plan_exact if exact or product.layout.needs_floats else plan_rounded)(product)
    (panels, order, x, bias, out), work, jobs = arguments(5), Workspace(), []
    if has_order:
        size, rows, columns = product.dtype.itemsize, product.rows, product.columns
        given, x = x, work.take(rows * columns * size)
        jobs += plan_permutation(rows, columns, size, inverse=False).on(given, order, x)
    jobs += plan.on(panels, x, bias, out, work=work.take(plan.work_bytes))
    return Plan(jobs, work.nbytes)
