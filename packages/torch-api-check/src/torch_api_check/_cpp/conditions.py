"""Evaluates the condition of an ``#if`` for one torch version.

The result is None if the condition depends on something unknown, such as a macro from the compiler's options.
"""

import ast
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

from .._data.api import Api
from .._data.releases import numbers

_HAS_INCLUDE = re.compile(r"""__has_include\s*\(\s*[<"]([^<>"]*)[>"]\s*\)""")
_DEFINED = re.compile(r"\bdefined\s*(?:\(\s*(\w+)\s*\)|(\w+))")
_VERSION_MACROS = ("TORCH_VERSION_MAJOR", "TORCH_VERSION_MINOR", "TORCH_VERSION_PATCH")
_MAX_LENGTH = 1000
_MAX_EXPANSIONS = 8
_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Eq: operator.eq, ast.NotEq: operator.ne,
    ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge,
}  # fmt: skip


def value_on(api: Api, index: int, condition: str, macros: Mapping[str, str]) -> int | None:
    """Evaluate an ``#if`` condition for the torch version ``api.timeline.points[index]``. Return None if unknown.

    `macros` holds the macros that the file has defined unconditionally, with their values.
    """
    version = dict(zip(_VERSION_MACROS, map(str, (*numbers(api.timeline.points[index].version), 0, 0)), strict=False))
    known = {**macros, **version}

    def has_include(match: re.Match[str]) -> str:
        has, lacks = api.header(match[1])
        return "1" if has >> index & 1 else "0" if has and lacks >> index & 1 else "unknown"

    text = condition
    for _ in range(_MAX_EXPANSIONS):
        text = _HAS_INCLUDE.sub(has_include, text)
        text = _DEFINED.sub(
            lambda m: "1" if (m[1] or m[2]) in (*known, "__has_include", "__cplusplus") else "unknown", text
        )
        text, before = re.sub(r"\w+", lambda word: known.get(word[0], word[0]), text), text
        if len(text) > _MAX_LENGTH:
            return None
        if text == before:
            break
    # Translate C's `!` to `~`, which binds as tightly in Python as `!` does in C. Python's `not` binds more loosely.
    text = re.sub(r"!(?!=)", "~", text.replace("~", "?")).replace("&&", " and ").replace("||", " or ")
    try:
        return _value(ast.parse(re.sub(r"\b(\d+)[uUlL]+\b", r"\1", text).strip(), mode="eval").body)
    except (SyntaxError, ValueError):
        return None


def _value(node: ast.expr) -> int | None:
    match node:
        case ast.Constant(value=int(number)):
            return number
        case ast.UnaryOp(op=ast.Invert()):
            return None if (inner := _value(node.operand)) is None else not inner
        case ast.BoolOp():
            truths = {None if each is None else bool(each) for each in map(_value, node.values)}
            decisive = isinstance(node.op, ast.Or)
            return decisive if decisive in truths else None if None in truths else not decisive
        case ast.BinOp(left=left, op=sign, right=right) | ast.Compare(left=left, ops=[sign], comparators=[right]):
            first, second = _value(left), _value(right)
            if first is not None and second is not None and type(sign) in _OPERATORS:
                return int(_OPERATORS[type(sign)](first, second))
    return None
