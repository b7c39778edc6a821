class Fault(AssertionError):
    """A kernel did what a GPU would refuse, or would answer unpredictably."""

    def __init__(self, message, thread=None):
        super().__init__(message)
        self.thread = thread


class Unsupported(NotImplementedError):
    """The interpreter doesn't know this opcode, modifier or operand."""


def forbid(wrong, threads, message):
    """Fault at the first thread for which `wrong` holds."""
    if wrong.any():
        raise Fault(message, threads[wrong.argmax()])
