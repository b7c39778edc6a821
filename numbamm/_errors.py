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


class NonFiniteGradientError(ValueError):
    """A gradient holds a NaN or an infinity, or overflows when it is sent. No state has changed.

    With a loss scale, catch it, skip the step and lower the scale.

    Examples
    --------
    >>> import numbamm as nmm
    >>> compressor = nmm.GradientCompressor(nmm.GradientCompressionConfig(enabled=True))
    >>> compressor.compress([1.0, float("inf")], name="w", loss_scale=1024.0)
    Traceback (most recent call last):
    numbamm.NonFiniteGradientError: GradientCompressor.compress: gradient 'w' must be finite, \
got inf at (1,)
    """

    __module__ = "numbamm"


class GpuUnavailableError(RuntimeError):
    """There is no GPU that numbamm can use, or a package that it needs for one is missing.

    Examples
    --------
    >>> import contextlib, numbamm as nmm
    >>> try:
    ...     device = nmm.Gpu()
    ... except nmm.GpuUnavailableError:
    ...     device = contextlib.nullcontext()  # so calls stay on the CPU
    >>> isinstance(device, nmm.Gpu) == nmm.gpu_available()
    True
    """

    __module__ = "numbamm"
