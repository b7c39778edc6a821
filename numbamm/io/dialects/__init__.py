"""The makers' ways of spreading a quantized layer over several tensors.

`recognition` picks rules from a model's config, and each maker's module has its own. They read a
`Layer` and describe it to `repacking`, which does no work until rows are first used.
`joining` applies the rules, and refuses each layer in which `unclaimed` finds a tensor left over.
"""

from .joining import join_layers
from .recognition import rules_for

__all__ = ["join_layers", "rules_for"]
