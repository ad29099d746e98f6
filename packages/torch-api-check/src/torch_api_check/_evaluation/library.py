"""Evaluates calls of functions from outside the project: builtins, packaging, importlib and test tools."""

import ast
import dataclasses
import re
from collections.abc import Callable
from typing import Any

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from .._data.api import COMPANIONS
from .._data.releases import matches
from .._names import other_packages
from .._names.meanings import Foreign, OwnClass, OwnModule, TorchName
from . import expressions, operations
from .evaluation import MAY_RAISE, READ_INSTALL, READ_VERSION, Evaluation
from .values import (
    NOT_KNOWN,
    UNKNOWN,
    UNSURE,
    Method,
    OwnFunction,
    Raised,
    SkipMarker,
    TorchVersion,
    Unknown,
    is_plain,
    is_unsure,
    negated,
    truth,
)

_BUILTINS = int, float, str, tuple, list, set, frozenset, dict, len, min, max, sum, sorted, zip, enumerate, reversed
_PURE: dict[str, Callable[..., Any]] = {function.__name__: function for function in _BUILTINS}
_PURE["re.compile"] = re.compile
_CONSTRUCTORS: list[tuple[str, Callable[[str], Any]]] = [
    (r"packaging\.version\.(parse|Version)$|^pkg_resources\.parse_version$", Version),
    (r"\.(LooseVersion|StrictVersion|TorchVersion)$", TorchVersion),
    (r"packaging\.specifiers\.SpecifierSet$", SpecifierSet),
]
_TYPES = {"str": str, "int": int, "float": float, "tuple": tuple, "list": list, "dict": dict, "Version": Version}
_LOOKS_INSIDE = re.compile(r"inspect\..*|dataclasses\.fields|typing\.get_type_hints|dir|vars")
_MAX_RANGE = 8
"""The largest bound of a ``range`` that is evaluated. A version has few parts, and longer loops would be slow."""
_TORCH_MODULE = re.compile(r"torch(\.\w+)*")


def _is_torch(name: object) -> bool:
    return isinstance(name, str) and bool(_TORCH_MODULE.fullmatch(name))


def _import(ev: Evaluation, name: str) -> Any:
    return ev.torch_name(tuple(name.split(".")), "ModuleNotFoundError")


def _find(ev: Evaluation, name: str) -> Any:
    """Return the torch module `name`, or None if the assumed torch version lacks it."""
    ev.traits |= READ_INSTALL if name == "torch" else READ_VERSION
    try:
        return _import(ev, name)
    except Raised:
        return None


def _torch_matches(spec: object, version: str) -> Any:
    try:
        return matches(spec, version) if isinstance(spec, str) else UNSURE
    except ValueError:
        return UNSURE


def any_of(values: list[Any]) -> Any:
    truths = [truth(value) for value in values]
    return True if True in truths else Unknown(is_unsure(values)) if None in truths else False


def call(ev: Evaluation, name: str, arguments: list[Any], keywords: dict[str, Any]) -> Any:
    """Evaluate a call of `name`, a function from outside the project. Returns `NOT_KNOWN` if it is unsupported."""
    for family in (_about_torch, _shared_helpers, _for_tests, _builtin):
        if (result := family(ev, name, arguments, keywords)) is not NOT_KNOWN:
            return result
    return NOT_KNOWN


def _about_torch(ev: Evaluation, name: str, arguments: list[Any], keywords: dict[str, Any]) -> Any:
    match name.replace("importlib_metadata", "importlib.metadata"), arguments:
        case "importlib.metadata.version", ["torch"]:
            return ev.version()
        case "importlib.metadata.version", [package] if package in COMPANIONS:
            ev.traits |= MAY_RAISE
            return ev.version_of(package)
        case "importlib.metadata.distribution" | "pkg_resources.get_distribution", ["torch"]:
            return Foreign("<torch distribution>")
        case "importlib.import_module", [module] if _is_torch(module):
            return _import(ev, module)
        case "__import__", [module] if _is_torch(module):
            _import(ev, module)
            return TorchName(("torch",))
        case "importlib.util.find_spec" | "pkgutil.find_loader", [module] if _is_torch(module):
            return _find(ev, module)
        case "hasattr", [owner, str(member)]:
            return expressions.has(ev, owner, member)
        case "getattr", [owner, str(member), *default]:
            exists = expressions.has(ev, owner, member) if default else True
            if isinstance(exists, Unknown):
                return exists
            return expressions.attribute(ev, owner, member) if exists else default[0]
        case _, [TorchName(), *_] if _LOOKS_INSIDE.fullmatch(name):
            return UNSURE
    for pattern, constructor in _CONSTRUCTORS:
        if re.search(pattern, name) and len(arguments) == 1 and isinstance(arguments[0], str):
            return operations.run(constructor, str(arguments[0]))
    return NOT_KNOWN


def _shared_helpers(ev: Evaluation, name: str, arguments: list[Any], keywords: dict[str, Any]) -> Any:
    """Evaluate a call of a version check that projects import from Lightning's or Hugging Face's libraries."""
    package, function = name.partition(".")[0], name.rpartition(".")[2]
    match package, function, arguments:
        case "lightning_utilities", "compare_version", ["torch", sign, str(wanted)]:
            return expressions.call(ev, sign, [Version(ev.version()), operations.run(Version, wanted)], {})
        case "lightning_utilities", "RequirementCache", [str(wanted)] if re.match(r"torch *[<>=!~]", wanted):
            return ev.version() in operations.run(SpecifierSet, wanted.removeprefix("torch"))
        case "accelerate" | "diffusers", "is_torch_version", [str(sign), str(wanted)]:
            return ev.version() in operations.run(SpecifierSet, sign + wanted)
        case "transformers", "is_torch_greater_or_equal", [str(wanted), *_]:
            ev.traits |= READ_INSTALL * ev.strict
            return Version(ev.version()) >= operations.run(Version, wanted)
    return NOT_KNOWN


def _for_tests(ev: Evaluation, name: str, arguments: list[Any], keywords: dict[str, Any]) -> Any:
    if name in other_packages.LEAVING:
        raise Raised("SystemExit", on_purpose=True)
    first = arguments[0] if arguments else keywords.get("condition", True)
    match name:
        case _ if name in other_packages.RUNS_IF:
            runs_if_true = other_packages.RUNS_IF[name]
            return SkipMarker(negated(first) if runs_if_true else UNSURE if isinstance(first, str) else first)
        case "pytest.mark.skip" | "unittest.skip":
            return SkipMarker(True)
        case "pytest.mark.torch_skip" | "pytest.mark.torch_xfail":
            applies = _torch_matches(keywords.get("spec", first), ev.version())
            return SkipMarker(UNSURE if applies and keywords.keys() & {"device", "platform"} else applies)
        # The call does not say which torch versions this marker is for. They are in torch-test-utils' registry of
        # gates, a separate file.
        case "pytest.mark.upstream":
            return SkipMarker(UNSURE)
        case "pytest.param" if "marks" in keywords:
            return keywords["marks"]
        case "pytest.mark.parametrize":
            return SkipMarker(skip_condition(arguments[1:]))
        case "torch_test_utils.torch_matches" if len(arguments) == 1 and not keywords:
            return _torch_matches(first, ev.version())
        case "pytest.importorskip" if _is_torch(first):
            oldest = keywords.get("minversion", arguments[1] if len(arguments) > 1 else None)
            new_enough = oldest is None or _torch_matches(isinstance(oldest, str) and f">={oldest}", ev.version())
            if not new_enough or (found := _find(ev, first)) is None:
                raise Raised("SystemExit", on_purpose=True)
            return UNSURE if new_enough is UNSURE else found
    return NOT_KNOWN


def skip_condition(value: Any) -> Any:
    """Return whether any skip marker in `value` skips the test. The markers may be in nested lists or tuples."""
    if isinstance(value, (list, tuple)):
        return any_of([skip_condition(item) for item in value])
    return value.condition if isinstance(value, SkipMarker) else UNSURE if is_unsure(value) else False


def _builtin(ev: Evaluation, name: str, arguments: list[Any], keywords: dict[str, Any]) -> Any:
    match name.split("."), arguments:
        case ["operator", sign], [left, right] if sign.strip("_") in operations.COMPARISONS.values():
            return ev.compare(sign.strip("_"), left, right)
        case ["re", method], [str(pattern), str(text)] if isinstance(
            operations.attribute(re.compile(""), method), Method
        ):
            return operations.call_method(Method(operations.run(re.compile, pattern), method), [text], {})
        case ["functools", "partial"], [OwnFunction() as function, *given] if not keywords:
            return dataclasses.replace(function, arguments=(*function.arguments, *given))
        case ["typing", "cast"], [_, value]:
            return value
        case ["range"], _ if all(isinstance(each, int) and abs(each) <= _MAX_RANGE for each in arguments):
            return operations.run(lambda: list(range(*arguments)))
        case ["bool"], [value]:
            return negated(negated(value))
        case ["callable"], [value] if value is None or isinstance(value, TorchName):
            return value is not None
        case ["any"], [list(values) | tuple(values)]:
            return any_of(list(values))
        case ["all"], [list(values) | tuple(values)]:
            return negated(any_of([negated(value) for value in values]))
        case ["map"], [function, list(values) | tuple(values)]:
            return [expressions.call(ev, function, [value], {}) for value in values]
        case ["isinstance"], [Unknown(), kind] if ev.traits & READ_VERSION and _is_a_stand_in(kind):
            return False
        case ["isinstance"], [value, kinds] if is_plain(value):
            kinds = kinds if isinstance(kinds, tuple) else (kinds,)
            types = [_TYPES.get(kind.name.rpartition(".")[2]) if isinstance(kind, Foreign) else None for kind in kinds]
            return NOT_KNOWN if None in types else isinstance(value, tuple(filter(None, types)))
        case ["float"], [text] if ev.as_meant(meant := operations.float_as_meant(text)):
            return meant
    if name in _PURE and is_plain(arguments) and is_plain(keywords):
        return operations.run(_PURE[name], *arguments, **keywords)
    return NOT_KNOWN


def _is_a_stand_in(kind: Any) -> bool:
    """Return whether `kind` is a placeholder for a class that torch lacks: None, ``()`` or an empty class."""
    if not isinstance(kind, OwnClass):
        return kind is None or kind == ()
    node = kind.scope.node
    is_empty = all(isinstance(statement, (ast.Pass, ast.Expr)) for statement in node.body)
    return is_empty and not getattr(node, "bases", ()) and node not in kind.scope.module.scope.node.body


def asks_about_torch(function: Any, arguments: list[Any]) -> bool:
    """Return whether a call that cannot be evaluated looks like a check of torch's version."""
    words = ["torch" if each == TorchName(("torch",)) else each for each in arguments]
    name = function.name if isinstance(function, Foreign) else ""
    return other_packages.asks_about_torch(name, [word for word in words if isinstance(word, str)])


def is_none(value: Any) -> Any:
    if value is None or isinstance(value, (OwnClass, OwnFunction, OwnModule)) or truth(value) or is_plain(value):
        return value is None
    return UNSURE if is_unsure(value) else UNKNOWN
