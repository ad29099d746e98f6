"""Converters for argparse's ``type=`` that several subcommands share."""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable
from typing import TypeVar

_T = TypeVar("_T")


def checked(convert: Callable[[str], _T]) -> Callable[[str], _T]:
    """Wrap a function for argparse's ``type=``, so that the message of its ValueError is shown."""

    def wrapper(text: str) -> _T:
        try:
            return convert(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from error

    return wrapper


def positive(text: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,2}", text):
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 to 999, got {text!r}")
    return int(text)


def seconds(text: str) -> float:
    if not re.fullmatch(r"[0-9]*\.?[0-9]+", text) or float(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a number of seconds above 0, got {text!r}")
    return float(text)
