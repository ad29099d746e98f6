"""The exceptions with which an isolated test fails when its interpreter dies or hangs.

`Crashed` and `Hung` do not inherit from each other or from RuntimeError. So an xfail marker accepts one of them only if
its ``raises`` names that class.
"""


class Crashed(Exception):
    """The interpreter of an isolated test died. The message gives the signal or exit status, and the Python stack."""

    __module__ = "torch_test_utils"


class Hung(Exception):
    """An isolated test ran past its timeout and was ended. The message gives the Python stack at that moment."""

    __module__ = "torch_test_utils"


class IsolationError(Exception):
    """The test could not be run in a subprocess. No marker can turn this error into an expected failure."""
