"""Groups similar errors by removing what varies from a message: addresses, shapes, numbers and temporary paths."""

from __future__ import annotations

import builtins
import functools
import re
from dataclasses import dataclass

_LINE_LIMIT = 200
_LITERALS_IN_PATTERN = 4
_NUMBER = r"[-+]?\d+(?:\.\d*)?(?:[eE][-+]?\d+)?"
_VARYING = re.compile(
    "|".join(
        [
            r"(?<=['\"(])(?:[A-Za-z]:\\|/)[^'\"()]*[/\\][^'\"()]*(?=['\")])",  # a quoted path, which may have spaces
            r"(?<![\w/.:])(?:[A-Za-z]:\\|/)[^\s'\",:()]*[/\\][^\s'\",:()]*",  # an absolute path
            r"\*{4}",  # the placeholder for a hidden password
            r"\b0x[0-9a-fA-F]+\b",  # a memory address
            r"\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b",  # a UUID
            r"\b(?=[a-f]*\d)[0-9a-f]{12,}\b",  # a hash
            r"\btmp(?=[a-z_]*\d|[a-z_]{8}\b)\w+",  # a name from `tempfile`
            r"\btensor\([^()]*\)?",
            r"(?<![^\W\d])\([-+\d\s.,e]*\)|\[[-+\d\s.,e\[\]]*\]",  # a shape, or a list of numbers
            rf"(?<![\w.]){_NUMBER}(?:[x.]\d+)*",  # a number, unless it ends a name such as float16
            r"(?<![\w.])-?(?:nan|inf)\b",
        ]
    )
)
# Matches the operands in pytest's message for a failed `assert`. They are removed, because their text depends on the
# values and on pytest's verbosity.
_OPERAND = re.compile(r"""b?'[^']*'|b?"[^"]*"|<[^\s=].*>|[\w.]*[(\[{].*[)\]}]|\S*\.\.\.\S*""")
_NEIGHBOURING_GAPS = re.compile(r"\0(?:[\s,]*\0)+")
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_CLASS_PREFIX = re.compile(r"((?:[\w<>]+\.)*[^\W\d]\w*)(?:: ?|\n|$)")
# From Python 3.12 on, tracebacks append a hint such as "Did you mean: 'x'?" to the error classes below. The hint is not
# part of str(exception), so it has to be removed before messages are compared.
_HINT = re.compile(r"\. Did you (mean|forget)\b.*\?$", re.MULTILINE)
_CLASSES_WITH_HINTS = ("AttributeError", "NameError", "ImportError", "ModuleNotFoundError", "UnboundLocalError")
_CLASS_ENDINGS = ("Error", "Exception", "Warning")


@dataclass(frozen=True)
class Cause:
    """An error without its varying details. Failures with equal causes are treated as one problem."""

    error_class: str
    """The exception class, spelled as in the ``raises`` argument of a marker. It is empty if nothing was raised."""
    literals: tuple[str, ...]
    """The parts of the message's first line that do not vary, in order."""

    @property
    def pattern(self) -> str:
        """A regular expression that matches the fixed parts of the message, or an empty string if there are none."""
        # Use only the first few literals, because each `.*` between them multiplies the time of a failed search.
        pieces = (piece.strip() for text in self.literals for piece in _UNPRINTABLE.split(text))
        literals = [piece for piece in pieces if re.search(r"[\w=<>]", piece)][:_LITERALS_IN_PATTERN]
        return ".*".join(re.sub(r"[\\.^$*+?{}\[\]|()]", r"\\\g<0>", text) for text in literals)


def cause_of(message: str, error_class: str | None = None) -> Cause:
    """Return the `Cause` of a failure ``message`` in pytest's form, ``Class: text``. Pass ``error_class`` if known.

    >>> cause_of("RuntimeError: shape [2, 3] is invalid for input of size 5")
    Cause(error_class='RuntimeError', literals=('shape ', ' is invalid for input of size '))
    >>> _.pattern
    'shape.*is invalid for input of size'
    """
    named, text = split_message(message, error_class)
    return Cause(named, literals_of(first_line(text)))


def split_message(message: str, error_class: str | None = None) -> tuple[str, str]:
    """Split a message in pytest's form into the name of the exception class and the exception's own text.

    >>> split_message("torch.jit.Error: bad"), split_message("assert 1 == 2"), split_message("worker crashed")
    (('torch.jit.Error', 'bad'), ('AssertionError', 'assert 1 == 2'), ('', 'worker crashed'))
    """
    if message.startswith("assert "):
        return error_class or "AssertionError", message
    found = _CLASS_PREFIX.match(message)
    if found is None:
        return error_class or "", message
    name, text = found[1], message[found.end() :]
    text = _HINT.sub("", text) if name in _CLASSES_WITH_HINTS else text
    if error_class:
        return error_class, text
    if name == "Failed":  # from `pytest.fail` and `pytest.raises`
        return "AssertionError", text
    if "." in name or name.endswith(_CLASS_ENDINGS) or isinstance(getattr(builtins, name, None), type):
        return name, text
    return "", message


def is_exception_text(message: str) -> bool:
    """Tell whether ``message`` is the text of an exception, rather than a note from pytest such as "worker crashed"."""
    return message.startswith("assert ") or bool(_CLASS_PREFIX.match(message))


def first_line(text: str) -> str:
    """Return the first line that is not blank."""
    return text.lstrip().partition("\n")[0].rstrip()


@functools.lru_cache(maxsize=4096)
def literals_of(line: str) -> tuple[str, ...]:
    """Return the parts of one line of a message that do not vary."""
    if line.startswith("assert "):
        line = _OPERAND.sub("\0", line)
    marked = _NEIGHBOURING_GAPS.sub("\0", _VARYING.sub("\0", line.removesuffix("...")))
    return tuple(filter(None, marked[:_LINE_LIMIT].split("\0")))
