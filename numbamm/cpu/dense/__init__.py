"""Dense matrix products: one loop nest (`driver`) that calls small routines chosen by a `plan`."""

from .arithmetic import is_supported
from .plan import Product, View, plan_product

__all__ = ["Product", "View", "is_supported", "plan_product"]
