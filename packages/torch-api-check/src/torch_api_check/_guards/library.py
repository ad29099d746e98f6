"""The outside functions that the interpreter knows: builtins, packaging, importlib and test frameworks."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any, Protocol

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from .._data.api import Name
from .._data.releases import matches
from . import operations
from .values import (
    UNKNOWN,
    UNSURE,
    Foreign,
    Method,
    OwnClass,
    OwnFunction,
    OwnModule,
    Raised,
    SkipMarker,
    TorchName,
    TorchVersion,
    Unknown,
    is_plain,
    is_unsure,
    negated,
    tells_of_torch,
    truth,
)


class Machine(Protocol):
    """What these functions need of the interpreter."""

    def version(self) -> str: ...
    def torch_name(self, name: Name, exception: str) -> Any: ...
    def has(self, owner: Any, name: str) -> Any: ...
    def attribute(self, owner: Any, name: str) -> Any: ...
    def compare(self, sign: str, left: Any, right: Any) -> Any: ...
    def call(self, function: Any, arguments: list[Any], keywords: dict[str, Any]) -> Any: ...
    def as_meant(self, result: Any) -> bool: ...


NOT_KNOWN = object()
"""The result of a function that this module does not know, or not with these arguments."""

_BUILTINS = int, float, str, tuple, list, set, frozenset, dict, len, min, max, sum, sorted, zip, enumerate, reversed
_PURE: dict[str, Callable[..., Any]] = {function.__name__: function for function in _BUILTINS}
_PURE["re.compile"] = re.compile
_CONSTRUCTORS: list[tuple[str, Callable[[str], Any]]] = [
    (r"packaging\.version\.(parse|Version)$|^pkg_resources\.parse_version$", Version),
    (r"\.(LooseVersion|StrictVersion|TorchVersion)$", TorchVersion),
    (r"packaging\.specifiers\.SpecifierSet$", SpecifierSet),
]
_TYPES = {"str": str, "int": int, "float": float, "tuple": tuple, "list": list, "dict": dict, "Version": Version}
_LEAVES = {"sys.exit", "exit", "quit", "os._exit", "pytest.skip", "pytest.xfail", "pytest.fail", "pytest.exit"}
_LOOKS_INSIDE = re.compile(r"inspect\..*|dataclasses\.fields|typing\.get_type_hints|dir|vars|hasattr|getattr")
_TORCH_MODULE = re.compile(r"torch(\.\w+)*")


def _is_torch(name: object) -> bool:
    return isinstance(name, str) and bool(_TORCH_MODULE.fullmatch(name))


def _import(machine: Machine, name: str) -> Any:
    return machine.torch_name(tuple(name.split(".")), "ModuleNotFoundError")


def _torch_matches(spec: object, version: str) -> Any:
    try:
        return matches(spec, version) if isinstance(spec, str) else UNSURE
    except ValueError:
        return UNSURE


def any_of(values: list[Any]) -> Any:
    truths = [truth(value) for value in values]
    return True if True in truths else Unknown(is_unsure(values)) if None in truths else False


def call(machine: Machine, name: str, arguments: list[Any], keywords: dict[str, Any]) -> Any:
    """The result of calling the foreign function `name`, or `NOT_KNOWN`."""
    for family in (_about_torch, _shared_helpers, _for_tests, _builtin):
        if (result := family(machine, name, arguments, keywords)) is not NOT_KNOWN:
            return result
    return NOT_KNOWN


def _about_torch(machine: Machine, name: str, arguments: list[Any], keywords: dict[str, Any]) -> Any:
    match name.replace("importlib_metadata", "importlib.metadata"), arguments:
        case "importlib.metadata.version", ["torch"]:
            return machine.version()
        case "importlib.metadata.distribution" | "pkg_resources.get_distribution", ["torch"]:
            return Foreign("<torch distribution>")
        case "importlib.import_module", [module] if _is_torch(module):
            return _import(machine, module)
        case "__import__", [module] if _is_torch(module):
            _import(machine, module)
            return TorchName(("torch",))
        case "importlib.util.find_spec" | "pkgutil.find_loader", [module] if _is_torch(module):
            try:
                return _import(machine, module)
            except Raised:
                return None
        case "hasattr", [owner, str(member)]:
            return machine.has(owner, member)
        case "getattr", [owner, str(member), *default]:
            exists = machine.has(owner, member) if default else True
            if isinstance(exists, Unknown):
                return exists
            return machine.attribute(owner, member) if exists else default[0]
        case _, [TorchName(), *_] if _LOOKS_INSIDE.fullmatch(name):
            return UNSURE
    for pattern, constructor in _CONSTRUCTORS:
        if re.search(pattern, name) and len(arguments) == 1 and isinstance(arguments[0], str):
            return operations.run(constructor, str(arguments[0]))
    return NOT_KNOWN


def _shared_helpers(machine: Machine, name: str, arguments: list[Any], keywords: dict[str, Any]) -> Any:
    """The version checks that projects import from Lightning's and Hugging Face's libraries."""
    package, function = name.partition(".")[0], name.rpartition(".")[2]
    match package, function, arguments:
        case "lightning_utilities", "compare_version", ["torch", sign, str(wanted)]:
            return machine.call(sign, [Version(machine.version()), operations.run(Version, wanted)], {})
        case "lightning_utilities", "RequirementCache", [str(wanted)] if re.match(r"torch *[<>=!~]", wanted):
            return machine.version() in operations.run(SpecifierSet, wanted.removeprefix("torch"))
        case "accelerate" | "diffusers", "is_torch_version", [str(sign), str(wanted)]:
            return machine.version() in operations.run(SpecifierSet, sign + wanted)
        case "transformers", "is_torch_greater_or_equal", [str(wanted), *_]:
            return Version(machine.version()) >= operations.run(Version, wanted)
    return NOT_KNOWN


def _for_tests(machine: Machine, name: str, arguments: list[Any], keywords: dict[str, Any]) -> Any:
    if name in _LEAVES:
        raise Raised("SystemExit")
    first = arguments[0] if arguments else keywords.get("condition", True)
    match name:
        case "pytest.mark.skipif" | "pytest.mark.xfail" | "unittest.skipIf":
            return SkipMarker(UNSURE if isinstance(first, str) else first)
        case "unittest.skipUnless":
            return SkipMarker(negated(first))
        case "pytest.mark.skip" | "unittest.skip":
            return SkipMarker(True)
        case "pytest.mark.torch_skip" | "pytest.mark.torch_xfail":
            applies = _torch_matches(keywords.get("spec", first), machine.version())
            return SkipMarker(UNSURE if applies and keywords.keys() & {"device", "platform"} else applies)
        case "pytest.mark.upstream":  # Its versions are in a registry.
            return SkipMarker(UNSURE)
        case "pytest.param" if "marks" in keywords:
            return keywords["marks"]
        case "pytest.mark.parametrize":
            return SkipMarker(skip_condition(arguments[1:]))
        case "torch_test_utils.torch_matches" if len(arguments) == 1 and not keywords:
            return _torch_matches(first, machine.version())
        case "pytest.importorskip" if _is_torch(first):
            oldest = keywords.get("minversion", arguments[1] if len(arguments) > 1 else None)
            new_enough = oldest is None or _torch_matches(isinstance(oldest, str) and f">={oldest}", machine.version())
            if not new_enough:
                raise Raised("SystemExit")
            return UNSURE if new_enough is UNSURE else _import(machine, first)
    return NOT_KNOWN


def skip_condition(value: Any) -> Any:
    """Whether any of the markers in a value, or in its nested lists, skips."""
    if isinstance(value, (list, tuple)):
        return any_of([skip_condition(item) for item in value])
    return value.condition if isinstance(value, SkipMarker) else UNSURE if is_unsure(value) else False


def _builtin(machine: Machine, name: str, arguments: list[Any], keywords: dict[str, Any]) -> Any:
    match name.split("."), arguments:
        case ["operator", sign], [left, right] if sign.strip("_") in operations.COMPARISONS.values():
            return machine.compare(sign.strip("_"), left, right)
        case ["re", method], [str(pattern), str(text)] if isinstance(
            operations.attribute(re.compile(""), method), Method
        ):
            return operations.call_method(Method(operations.run(re.compile, pattern), method), [text], {})
        case ["functools", "partial"], [OwnFunction() as function, *given] if not keywords:
            return dataclasses.replace(function, arguments=(*function.arguments, *given))
        case ["typing", "cast"], [_, value]:
            return value
        case ["bool"], [value]:
            return negated(negated(value))
        case ["callable"], [value] if value is None or isinstance(value, TorchName):
            return value is not None
        case ["any"], [list(values) | tuple(values)]:
            return any_of(list(values))
        case ["all"], [list(values) | tuple(values)]:
            return negated(any_of([negated(value) for value in values]))
        case ["map"], [function, list(values) | tuple(values)]:
            return [machine.call(function, [value], {}) for value in values]
        case ["isinstance"], [value, kinds] if is_plain(value):
            kinds = kinds if isinstance(kinds, tuple) else (kinds,)
            types = [_TYPES.get(kind.name.rpartition(".")[2]) if isinstance(kind, Foreign) else None for kind in kinds]
            return NOT_KNOWN if None in types else isinstance(value, tuple(filter(None, types)))
        case ["float"], [text] if machine.as_meant(meant := operations.float_as_meant(text)):
            return meant
    if name in _PURE and is_plain(arguments) and is_plain(keywords):
        return operations.run(_PURE[name], *arguments, **keywords)
    return NOT_KNOWN


def asks_about_torch(function: Any, arguments: list[Any]) -> bool:
    """Whether a call that cannot be followed looks like a question about torch's version.

    Examples are ``is_torch_version(">=", "2.5")`` and ``RequirementCache("torch>=2.5")``.
    """
    name = function.name if isinstance(function, Foreign) else ""
    words = [argument for argument in arguments if isinstance(argument, str)]
    has_version = any(re.search(r"\d\.\d", word) for word in words)
    if tells_of_torch(name) or (has_version and "torch" in name.rpartition(".")[2].lower()):
        return True
    if "torch" in words or any(
        isinstance(argument, TorchName) and argument.name == ("torch",) for argument in arguments
    ):
        return has_version or bool(re.search("version|distribution|metadata", name, re.IGNORECASE))
    return any(re.fullmatch(r"torch\s*[<>=!~].*|torch(\.\w+)+", word) for word in words)


def is_none(value: Any) -> Any:
    if value is None or isinstance(value, (OwnClass, OwnFunction, OwnModule)) or truth(value) or is_plain(value):
        return value is None
    return UNSURE if is_unsure(value) else UNKNOWN
