"""Prepares values and exceptions to be sent from an isolated test's subprocess, even if they cannot be pickled."""

from __future__ import annotations

import pickle
from contextlib import suppress
from dataclasses import dataclass


def can_pickle(value: object) -> bool:
    try:
        pickle.loads(pickle.dumps(value))
    except Exception:
        return False
    return True


def portable(value: object) -> object:
    return value if can_pickle(value) else repr(value)


@dataclass(frozen=True)
class PackedError:
    """A picklable form of an exception that keeps its ``__cause__`` or ``__context__``, which plain pickling drops.

    The exception is stored as bytes, so the receiving process imports the exception's module only when it calls
    `unpack`.
    """

    pickled: bytes | None
    name: str
    message: str
    earlier: PackedError | None
    earlier_is_cause: bool

    @classmethod
    def of(cls, error: BaseException, depth: int = 20) -> PackedError:
        earlier = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
        message = ""
        with suppress(Exception):
            message = str(error)
        return cls(
            pickle.dumps(error) if can_pickle(error) else None,
            type(error).__name__,
            message,
            cls.of(earlier, depth - 1) if earlier is not None and depth else None,
            error.__cause__ is not None,
        )

    def unpack(self) -> BaseException:
        """Return the unpickled exception.

        If it cannot be unpickled, return a stand-in with the same class name and message.
        """
        error: BaseException = type(self.name, (Exception,), {})(self.message)
        if self.pickled is not None:
            with suppress(Exception):
                error = pickle.loads(self.pickled)
        if self.earlier is not None:
            setattr(error, "__cause__" if self.earlier_is_cause else "__context__", self.earlier.unpack())
        return error
