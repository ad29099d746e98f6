"""Encodes the parameters of torch's functions as strings such as ``a,/,b=1,!,*,c='x',**``.

As in Python, ``/`` ends the positional-only parameters and ``*`` starts the keyword-only ones. ``**`` means that any
keyword is accepted. A default that is not a short literal is written ``...``. A leading ``~`` marks a C++ function: its
overloads are merged, so the order of its parameters means nothing.

``!`` says that the function certainly takes no further positional argument. Files that were recorded by early versions
of torch-api never contain ``!``.
"""

import ast
import dis
import inspect
import re
from collections import defaultdict
from pathlib import Path
from types import FunctionType
from typing import Any

from .sources import statements

UNKNOWN = "?"
NO_ARGUMENTS = "self,!"
"""The signature of a class that inherits its constructor from `object`."""
# The argument parser of the tensor operators also accepts NumPy's names for these parameters.
_NUMPY_NAMES = {"dim": ["axis"], "keepdim": ["keepdims"], "input": ["x", "a", "x1"], "other": ["x2"]}
_PARSER_SIGNATURE = re.compile(rb"\0(\w+)\(((?:[A-Za-z*][ -~]*)?)\)(?:\|\w+)?(?=\0)")
_PARSER_PARAMETER = re.compile(r"(?:^|, )[\w:<>?*\[\],]+ (\w+)(?:=([^ ]+))?(?=, |$)")
_PARSER_LITERAL = re.compile(r"True|False|-?\d[\d.e-]*|\"\w*\"")


def _literal(value: object) -> str:
    plain = value is None or type(value) in (bool, int, float, str) or type(value).__name__ == "dtype"
    text = repr(value) if plain else "..."
    return text if re.fullmatch(r"[\w.'+-]{1,40}", text) else "..."


def _may_take_more(wrapper: Any) -> bool:
    """Return whether a decorator's `wrapper` may accept more positional arguments than the function it wraps.

    A wrapper that calls ``len`` or takes a slice may be consuming some of its ``*args`` itself.
    """
    if not isinstance(wrapper, FunctionType):
        return type(wrapper).__module__ != "functools"
    code = wrapper.__code__
    steps = dis.get_instructions(code)
    return "len" in code.co_names or any("SLICE" in step.opname or isinstance(step.argval, slice) for step in steps)


def of_python(function: Any) -> str:
    """Return the encoded signature of the Python `function`, including keywords that its decorators handle."""
    layers = [function]
    while len(layers) < 20 and hasattr(layers[-1], "__wrapped__"):
        layers.append(layers[-1].__wrapped__)
    extra: set[str] = set()
    takes_more = False
    for layer in layers[:-1]:
        takes_more = takes_more or _may_take_more(layer)
        if not isinstance(layer, FunctionType):
            continue
        code = layer.__code__
        if not code.co_flags & inspect.CO_VARKEYWORDS:
            function = layer
            break
        extra.update(code.co_varnames[code.co_argcount : code.co_argcount + code.co_kwonlyargcount])
        if "pop" in code.co_names:
            held = [*code.co_consts, *inspect.getclosurevars(layer).nonlocals.values()]
            extra.update(word for word in held if isinstance(word, str) and word.isidentifier())
    else:
        function = layers[-1]
    if not isinstance(function, FunctionType):
        return UNKNOWN

    parameters = inspect.signature(function, follow_wrapped=False).parameters
    groups: dict[object, list[str]] = defaultdict(list)
    for name, parameter in parameters.items():
        default = "" if parameter.default is parameter.empty else f"={_literal(parameter.default)}"
        groups[parameter.kind].append(name + default)
    kinds = inspect.Parameter
    positional_only = groups[kinds.POSITIONAL_ONLY]
    keyword_only = groups[kinds.KEYWORD_ONLY] + [f"{name}=..." for name in sorted(extra - parameters.keys())]
    # Read `*args` and `**kwargs` from the code object, since torch may have set a `__signature__` that hides them.
    flags = function.__code__.co_flags
    return ",".join(
        (positional_only and [*positional_only, "/"])
        + groups[kinds.POSITIONAL_OR_KEYWORD]
        + ([] if takes_more or flags & inspect.CO_VARARGS else ["!"])
        + (keyword_only and ["*", *keyword_only])
        + (["**"] if flags & inspect.CO_VARKEYWORDS else [])
    )


def of_pybind(function: Any) -> str:
    """Return the encoded signature of a pybind11 `function`, parsed from the overloads listed in its docstring."""
    owner = getattr(getattr(function, "__func__", function), "__self__", None)
    if not re.search("PyCapsule|pybind11", type(owner).__name__):
        return UNKNOWN
    overloaded = "Overloaded function." in (docstring := function.__doc__ or "")
    overloads = re.findall(r"^\d+\. \w+\((.*)\) -> " if overloaded else r"\A\w+\((.*)\) -> ", docstring, re.MULTILINE)
    if not overloads or any("**" in overload for overload in overloads):
        return UNKNOWN
    return "~" + ",".join(dict.fromkeys(re.findall(r"(?:^|, )(\w+): ", ", ".join(overloads))))


class Operators:
    """Finds the keyword arguments of the C++ tensor operators, such as ``torch.sum`` and ``Tensor.to``.

    Three sources are merged, since each has gaps. The signatures that torch's argument parser uses are plain strings in
    its shared library, but the linker drops a string that is a suffix of another. The ``.pyi`` stubs leave out whole
    modules and some overloads. The ATen schemas lack the functions whose Python bindings are written by hand.
    """

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._parsed: dict[str, dict[str, set[str]]] = {}
        self._stubbed: dict[str, set[str]] = defaultdict(set)
        folder = Path(torch.__file__).parent
        for library in folder.glob("lib/*torch_python.*"):
            for name, text in _PARSER_SIGNATURE.findall(library.read_bytes()):
                for keyword, default in _PARSER_PARAMETER.findall(text.decode()):
                    self._parsed.setdefault(name.decode(), {}).setdefault(keyword, set()).add(default)
        for stub in ("_VariableFunctions", "_nn", "__init__"):
            if (path := folder / "_C" / f"{stub}.pyi").is_file():
                self._read_stub(ast.parse(path.read_bytes()).body)

    def _read_stub(self, body: list[ast.stmt]) -> None:
        for node in statements(body):
            if isinstance(node, ast.FunctionDef):
                self._stubbed[node.name].update(argument.arg for argument in node.args.args + node.args.kwonlyargs)
            elif isinstance(node, ast.ClassDef) and node.name.endswith("TensorBase"):
                self._read_stub(node.body)

    def signature(self, name: str) -> str:
        parsed = self._parsed.get(name, {})
        keywords = {*parsed, *self._stubbed.get(name, ())} - {"self"}
        schemas = self._torch._C._jit_get_schemas_for_operator(f"aten::{name}")
        if not parsed and not (schemas and any(other.endswith(name) for other in self._parsed)):
            return UNKNOWN
        for schema in schemas:
            names = {argument.name for argument in schema.arguments}
            keywords.update("input" if word == "self" else word for word in names)
            if "pin_memory" in names:
                keywords.add("requires_grad")
            if any(argument.kwarg_only and argument.alias_info for argument in schema.arguments):
                keywords.add("out")
        keywords.update([alias for keyword in keywords for alias in _NUMPY_NAMES.get(keyword, ())])

        def written(keyword: str) -> str:
            default, *others = parsed.get(keyword, {""})
            known = not others and _PARSER_LITERAL.fullmatch(default)
            return f"{keyword}={_literal(ast.literal_eval(default))}" if known else keyword

        return "~" + ",".join(map(written, sorted(keywords)))
