"""A quantization config, read with suspicion."""

from collections import ChainMap
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ..._errors import FormatError
from ..files import quoted, refusal
from .layers import is_positive


class Disagreement(NamedTuple):
    """In the place of a value on which two files disagree. It is refused if it is ever needed."""

    description: str


class Settings(NamedTuple):
    """A JSON object in the file at `path`. A null counts as absent."""

    path: Path
    values: Mapping[str, Any]

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        if isinstance(value, Disagreement):
            raise self.refusal(f"the configs disagree on {key}: {value.description}")
        return default if value is None else value

    def merged(self, other: "Settings") -> "Settings":
        """These settings, completed by those of another file."""
        values = dict(self.values)
        for key, theirs in other.values.items():
            ours = values.get(key)
            if ours in (None, {}):
                values[key] = theirs
            elif theirs not in (None, {}, ours) and str(ours).lower() != str(theirs).lower():
                values[key] = Disagreement(
                    f"{quoted(ours)} here, and {quoted(theirs)} in {quoted(other.path.name)}"
                )
        return Settings(self.path, values)

    def with_overrides(self) -> list["Settings"]:
        """These settings, and what each entry of GPTQModel's `dynamic` makes of them."""
        dynamic = self.section("dynamic")
        entries = [entry for entry in dynamic.values.values() if isinstance(entry, dict)]
        return [self, *(Settings(self.path, ChainMap(e, self.values)) for e in entries)]  # type: ignore[arg-type]

    def section(self, key: str) -> "Settings":
        values = self.get(key, {})
        if not isinstance(values, dict):
            raise self.refusal(f"{quoted(key)} must be an object, got {quoted(values)}")
        return Settings(self.path, values)

    def choice(self, key: str, allowed: Collection[Any], default: Any = None) -> Any:
        """One of `allowed`, in any case. Anything else is refused by name."""
        value = self.get(key, default)
        for option in allowed:
            if str(option).lower() == str(value).lower():
                return option
        raise self.refusal(
            f"{key} {quoted(value)} is not supported; numbamm reads {', '.join(map(str, allowed))}"
        )

    def size(self, key: str) -> int:
        value = self.get(key)
        if not is_positive(value):
            raise self.refusal(f"{key} must be a positive integer, got {quoted(value)}")
        return int(value)

    def group_size(self) -> int | None:
        """None for one group to a row."""
        return None if self.get("group_size") == -1 else self.size("group_size")

    def tile(self, key: str) -> tuple[int, int]:
        value = self.get(key)
        if not isinstance(value, list) or len(value) != 2 or not all(map(is_positive, value)):
            raise self.refusal(f"{key} must be two positive integers, got {quoted(value)}")
        return value[0], value[1]

    def forbid(self, key: str, meaning: str) -> None:
        if self.get(key):
            raise self.refusal(f"{key} is set, and numbamm doesn't read {meaning}")

    def refusal(self, problem: str) -> FormatError:
        return refusal(self.path, problem)
