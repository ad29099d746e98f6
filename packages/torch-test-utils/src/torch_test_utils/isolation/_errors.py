"""What an isolated test fails with when its interpreter dies or hangs.

Neither derives from the other, or from RuntimeError, so a gate expects only the one that it names.
"""


class Crashed(Exception):
    """The interpreter of an isolated test died. The message gives the signal or exit status, and the Python stack."""

    __module__ = "torch_test_utils"


class Hung(Exception):
    """An isolated test ran past its timeout and was ended. The message gives the Python stack at that moment."""

    __module__ = "torch_test_utils"


class IsolationError(Exception):
    """The test could not be run in isolation. No xfail or gate turns this into an expected failure."""
