"""Reads torch's source files for what introspection misses, such as names that only some builds define."""

import ast
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from . import deprecations

# An annotation may go on over several lines, so an opening bracket at the end of its first line counts like the `=`.
_INSTANCE_ATTRIBUTE = re.compile(
    r"""\bself\.(\w+)\s*(?:(?::[^=\n]+)?=(?!=)|: [^=\n]*[(\[]\n)|(?:setattr__|register_\w+)\(\s*["'](\w+)"""
)
_SET_FROM_OUTSIDE = re.compile(r"^ +(?!self\.\w+ = )\w[\w.]*\.(\w+) = ", re.MULTILINE)
_UNPACKED_INTO = re.compile(r"^ +\(?((?:\s*[\w.]+,)+\s*[\w.]*)\)? = ", re.MULTILINE)


@dataclass
class Source:
    """What one source file defines. The dictionaries are keyed by qualified name, with "" for the module itself."""

    bound: dict[str, set[str]] = field(default_factory=dict)
    """For the module and each class, the names that any branch of it defines, including instance attributes."""
    constructed: dict[str, set[str]] = field(default_factory=dict)
    """The attributes that a class's ``__init__`` sets."""
    set_from_outside: set[str] = field(default_factory=set)
    """The attributes that the file sets on objects other than ``self``. Any class in the file may have them."""
    deprecated: dict[str, str] = field(default_factory=dict)
    """The functions, or the module, that always emit a deprecation warning, each with its replacement or ""."""
    star_imports: list[str] = field(default_factory=list)
    """The modules in ``from ... import *``, as written."""


def statements(body: Sequence[ast.stmt]) -> Iterator[ast.stmt]:
    """Yield the statements of `body`, entering every ``if``, ``try`` and ``with`` block that may run on import."""
    for node in body:
        if not isinstance(node, (ast.If, ast.Try, ast.With)):
            yield node
            continue
        if not (
            isinstance(node, ast.If) and re.fullmatch(r"[\w.]*TYPE_CHECKING|__name__ == .*", ast.unparse(node.test))
        ):
            yield from statements(node.body)
        for handler in getattr(node, "handlers", ()):
            yield from statements(handler.body)
        yield from statements([*getattr(node, "orelse", ()), *getattr(node, "finalbody", ())])


def read_source(path: Path) -> Source:
    source = Source()
    try:
        text = path.read_text(encoding="utf-8")
        tree = ast.parse(text)
    except (OSError, SyntaxError, ValueError):  # a compiled module, or a file for a newer Python
        return source
    lines = text.split("\n")

    def attributes_set_in(node: ast.stmt) -> set[str]:
        code = "\n".join(lines[node.lineno : node.end_lineno])
        unpacked = re.findall(r"\bself\.(\w+)", " ".join(_UNPACKED_INTO.findall(code)))
        return {*unpacked, *(direct or named for direct, named in _INSTANCE_ATTRIBUTE.findall(code))}

    def read_scope(body: Sequence[ast.stmt], scope: str) -> None:
        names = source.bound.setdefault(scope, set())
        for node in statements(body):
            if isinstance(node, ast.ClassDef):
                names.add(node.name)
                inner = f"{scope}.{node.name}".lstrip(".")
                read_scope(node.body, inner)
                source.bound[inner].update(attributes_set_in(node))
            elif isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
                names.add(node.name)
                if node.name == "__init__":
                    source.constructed[scope] = attributes_set_in(node)
                if (replacement := deprecations.from_body(node.body)) is not None:
                    source.deprecated[f"{scope}.{node.name}".lstrip(".")] = replacement
            elif isinstance(node, ast.ImportFrom) and node.names[0].name == "*":
                source.star_imports.append("." * node.level + (node.module or ""))
            elif isinstance(node, (ast.Import, ast.ImportFrom)) and path.suffix != ".pyi":
                names.update(alias.asname or alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, (ast.Assign, ast.AnnAssign)):
                for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                    names.update(part.id for part in getattr(target, "elts", [target]) if isinstance(part, ast.Name))
            elif isinstance(node, ast.Delete):
                names.difference_update(target.id for target in node.targets if isinstance(target, ast.Name))

    read_scope(tree.body, "")
    source.set_from_outside = set(_SET_FROM_OUTSIDE.findall(text))
    for declared in re.findall(r"^ +global (\w+(?:, \w+)*)$", text, re.MULTILINE):
        source.bound[""].update(re.findall(r"\w+", declared))
    if (replacement := deprecations.from_body(tree.body)) is not None:
        source.deprecated[""] = replacement
    return source
