"""The library's own exceptions."""


class FormatError(ValueError):
    """A file or a byte string is damaged, or is in a format that numbamm does not read."""

    __module__ = "numbamm"
