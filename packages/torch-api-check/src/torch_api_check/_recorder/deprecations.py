"""Detects that torch has deprecated a function, class or module, and extracts the name of its replacement."""

import ast
import inspect
import re
from collections.abc import Sequence

_DEPRECATED = re.compile(r"deprecat", re.IGNORECASE)
_REPLACEMENT = re.compile(r"(?:\buse|\busing|in favou?r of|switch to)\s+(?::\w+:)?[`'\"~]*(torch(?:\.\w+)+)", re.I)
_ABOUT_AN_ARGUMENT = re.compile(r"\b(?:arguments?|parameters?|kwargs?|keyword|flag|option)\b", re.IGNORECASE)


def replacement_in(message: str) -> str:
    """Return the torch name that the deprecation `message` recommends, or an empty string."""
    match = _REPLACEMENT.search(message)
    return match[1] if match else ""


def from_docstring(name: str, docstring: object) -> str | None:
    """Return the replacement for `name` if `docstring` deprecates it, or "" if no replacement is named.

    Returns None if the docstring deprecates nothing, or only an argument.
    """
    if not isinstance(docstring, str) or "eprecated" not in docstring:
        return None
    subject = rf"(?:This (?:function|class|method|API|module)|(?:`|torch\.)[\w.~]*\b{re.escape(name)}[()`]*)"
    text = inspect.cleandoc(docstring)
    if match := re.search(rf"{subject}\s+(?:is|has been)\s+(?:now\s+)?deprecated", text):
        return replacement_in(text[match.start() : match.end() + 300])
    match = re.search(r"^\.\. deprecated::.*(?:\n +.*)*", text, re.MULTILINE)
    if match and not _ABOUT_AN_ARGUMENT.search(match[0]) and ":attr:" not in match[0]:
        return replacement_in(match[0])
    return None


def from_body(body: Sequence[ast.stmt]) -> str | None:
    """If `body` always warns of a deprecation, return the replacement that it names or "". Otherwise return None."""
    for statement in body:
        found = None
        if isinstance(statement, ast.Expr) and isinstance(call := statement.value, ast.Call):
            if getattr(call.func, "attr", getattr(call.func, "id", "")) == "warn":
                parts = [node.value for node in ast.walk(call) if isinstance(node, ast.Constant)]
                message = " ".join(part for part in parts if isinstance(part, str))
                found = replacement_in(message) if _DEPRECATED.search(message) else None
        elif isinstance(statement, ast.With):
            found = from_body(statement.body)
        elif isinstance(statement, ast.If):
            if any(isinstance(inner, ast.Return) for inner in statement.body):
                return None
            branches = [from_body(statement.body), from_body(statement.orelse)]
            if None not in branches:
                found = branches[1]
        if found is not None:
            return found
    return None
