"""A model's config, or any other JSON object in its files, read with suspicion."""

import json
from collections import ChainMap
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from .._errors import FormatError
from .files import MAX_HEADER_BYTES, printable, quoted, refusal

_MAX_SIZE = (1 << 62) - 1


class Disagreement(NamedTuple):
    """In the place of a value on which two files disagree. It is refused if it is ever needed."""

    description: str


class Settings(NamedTuple):
    """A JSON object in the file at `path`. A null counts as absent."""

    path: Path
    values: Mapping[str, Any]

    @classmethod
    def read(cls, path: Path) -> "Settings":
        """A whole file, with or without a byte order mark."""
        if (size := path.stat().st_size) > MAX_HEADER_BYTES:
            raise refusal(
                path, f"the file has {size} bytes; the limit for JSON is {MAX_HEADER_BYTES}"
            )
        return cls._parse(path, "the file", path.read_bytes())

    @classmethod
    def versioned(cls, path: Path, key: str, text: Any, version: int) -> "Settings":
        """The value of one of our own metadata keys."""
        settings = cls._parse(path, key, text)
        if type(found := settings.get("version")) is not int or found != version:
            raise refusal(path, f"{key} has version {printable(found)}; version {version} is read")
        return settings

    @classmethod
    def _parse(cls, path: Path, what: str, text: Any) -> "Settings":
        try:
            values = json.loads(text)
        except (TypeError, ValueError, RecursionError) as error:
            raise refusal(path, f"{what} is not valid JSON: {printable(error)}") from None
        if not isinstance(values, dict):
            raise refusal(path, f"{what} must be a JSON object, got {type(values).__name__}")
        return cls(path, values)

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        if isinstance(value, Disagreement):
            raise self.refusal(f"the configs disagree on {key}: {value.description}")
        return default if value is None else value

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Settings":
        """For the keys that are left out. A null stays, and so counts as having no value."""
        return Settings(self.path, {**defaults, **self.values})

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

    def size(
        self, key: str, default: int | None = None, *, least: int = 1, most: int = _MAX_SIZE
    ) -> int:
        value = self.get(key, default)
        if type(value) is not int or not least <= value <= most:
            is_bounded = (least, most) != (1, _MAX_SIZE)
            allowed = f"an integer from {least} to {most}" if is_bounded else "a positive integer"
            raise self.refusal(f"{key} must be {allowed}, got {quoted(value)}")
        return value

    def number(
        self, key: str, default: float | None = None, *, least: float = 1e-30, most: float = 1e30
    ) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not least <= value <= most:
            raise self.refusal(
                f"{key} must be a number from {least:g} to {most:g}, got {quoted(value)}"
            )
        return float(value)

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


def is_positive(value: object) -> bool:
    return type(value) is int and 0 < value <= _MAX_SIZE
