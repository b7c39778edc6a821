"""Write docs/api.md from the docstrings: `make docs`."""

import enum
import importlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

MODULES = "numbamm", "numbamm.nn", "numbamm.io", "numbamm.llm", "numbamm.moshi", "numbamm.torch"
PAGE = Path(__file__).parents[1] / "docs" / "api.md"
_CONSTANTS = {
    "FORMATS": "Each [format's](formats.md) description, by name.",
    "__version__": "This release's number.",
}
_OPENING = """\
<!-- `make docs` writes this page from the docstrings. -->
# API

These names are public, and a program written against them keeps working in later releases. All else
is private. `help(name)` has each one's arguments and an example.

An argument of the wrong type or dtype is a `TypeError`, a wrong shape or value a `ValueError`, and
a damaged or unsupported file a `FormatError`. A message names the call, what it got and what is
allowed. Nothing falls back silently to another format, precision or device.
"""


def _signature(name: str, thing: Any) -> str:
    """Without annotations, which `help` shows. A class that users don't construct has none."""
    if isinstance(thing, type) and (
        issubclass(thing, enum.Enum) or not inspect.isfunction(thing.__init__)
    ):
        return name
    if not callable(thing):
        return name
    parameters = [p for p in inspect.signature(thing).parameters.values() if p.name != "self"]
    if parameters and all(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters):
        return name if isinstance(thing, type) else f"{name}(...)"
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
    return name + re.sub(r"<(?:class ')?([\w.]+)[^>]*>", r"\1", str(bare))


def _summary(thing: Any) -> str:
    return " ".join((inspect.getdoc(thing) or "").partition("\n\n")[0].split())


def _members(kind: type) -> Iterator[tuple[str, Any]]:
    """Its documented methods and properties, with those that it inherits from our own classes."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("numbamm")]
    for name in dict.fromkeys(name for base in reversed(ours) for name in vars(base)):
        member = getattr(kind, name, None)
        is_code = inspect.isroutine(member) or isinstance(member, property)
        if not name.startswith("_") and is_code and member.__doc__:
            yield name, member


def page() -> str:
    lines, seen = [_OPENING], {}
    for title in MODULES:
        module = importlib.import_module(title)
        lines.append(f"\n## `{title}`\n\n")
        for name in sorted(module.__all__, key=str.lower):
            thing = getattr(module, name)
            if seen.setdefault(id(thing), title) != title:
                lines.append(f"- `{name}`: the same as in `{seen[id(thing)]}`.\n")
                continue
            lines.append(
                f"- `{_signature(name, thing)}`: {_CONSTANTS.get(name) or _summary(thing)}\n"
            )
            for inner, member in _members(thing) if isinstance(thing, type) else ():
                lines.append(f"  - `.{_signature(inner, member)}`: {_summary(member)}\n")
    return "".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8", newline="\n")
