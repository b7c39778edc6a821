"""The library's own exceptions."""


class FormatError(ValueError):
    """A file or a byte string is damaged, or is in a format that numbamm does not read.

    Examples
    --------
    >>> import numbamm as nmm
    >>> try:
    ...     nmm.CompressedGradient.from_bytes(b"damaged")
    ... except nmm.FormatError as error:
    ...     print(isinstance(error, ValueError))
    True
    """

    __module__ = "numbamm"


class GpuUnavailableError(RuntimeError):
    """There is no GPU that numbamm can use, or a package that it needs for one is missing."""

    __module__ = "numbamm"
