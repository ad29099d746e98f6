"""Imports every module of torch, torchvision and torchaudio, and lists their members."""

import contextlib
import importlib
import importlib.util
import inspect
import json
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from . import deprecations, native, signatures
from .sources import Source, read_source

_PACKAGES = ("torch", "torchvision", "torchaudio")
# Do not import scripts, torch's own test suite, generated code or vendored projects. Importing them is slow or has side
# effects.
_NOT_IMPORTED = re.compile(
    r"\.(__main__|examples?|_vendor|vendored_templates|serialized_patterns|artifacts|testing\._internal)(\.|$)"
    r"|^torch\.(bin|include|lib|share|test|csrc)(\.|$)"
)
_OPERATOR_MODULES = ("_VariableFunctions", "_nn", "_linalg", "_fft", "_special", "_sparse", "_nested")
_IN_ANY_MODULE = {*vars(ModuleType("")), "__file__", "__cached__", "__builtins__", "__path__", "__annotations__"}
_NO_SUCH_NAME = "no_release_of_torch_has_this"


def module_names(folder: Path, package: str) -> Iterator[str]:
    yield package
    for path in sorted(folder.iterdir()):
        if path.is_dir() and path.name.isidentifier() and any(path.rglob("*.py")):
            yield from module_names(path, f"{package}.{path.name}")
        elif path.suffix == ".py" and path.stem.isidentifier() and path.stem != "__init__":
            yield f"{package}.{path.stem}"


def _is_torch(name: object) -> bool:
    return isinstance(name, str) and name.partition(".")[0] in _PACKAGES


def _folder_of(package: str) -> Path:
    return Path(inspect.getfile(sys.modules[package])).parent


def _has_type(value: object, kind: type) -> bool:
    """Like `isinstance`, but ignore ``value.__class__``, which some of torch's proxies fake or raise on."""
    return issubclass(type(value), kind)


class Walker:
    def __init__(self, torch: Any) -> None:
        self.namespaces: dict[str, dict[str, str]] = {}
        self._torch = torch
        self._operators = signatures.Operators(torch)
        holders = [torch.Tensor.__base__, *(getattr(torch._C, name, None) for name in _OPERATOR_MODULES)]
        self._is_operator = {id(v): v for h in holders for v in (getattr(h, name, None) for name in dir(h))}
        self._sources: dict[tuple[str, str], Source] = {}
        self._entries: dict[int, tuple[object, str]] = {}
        self._pending: list[tuple[Callable[[str, Any], dict[str, str]], str, object]] = []

    def walk(self, failed: list[str]) -> None:
        """Fill `self.namespaces` with the members of every imported torch module, and of the classes in those.

        The modules in `failed` could not be imported. They are recorded as existing, with unknown members.
        """
        loaded = {name: module for name, module in list(sys.modules.items()) if _is_torch(name) and module is not None}
        # If `sys.modules` has a module under several names, list it under its `__name__` and make the others aliases.
        for name, module in sorted(loaded.items(), key=lambda item: getattr(item[1], "__name__", "") != item[0]):
            if id(module) in self._entries:
                self.namespaces[name] = {"<self>": "v", "<alias>": self._entries[id(module)][1][1:]}
            else:
                self._enqueue("m", name, module, self._module_members)
        for name in failed:
            self.namespaces.setdefault(name, {"<self>": "?"})
        modules = list(self.namespaces)
        while self._pending:
            list_members, name, value = self._pending.pop(0)
            self.namespaces[name] = list_members(name, value)
        for name in modules:
            parent, _, child = name.rpartition(".")
            if parent in self.namespaces and self.namespaces[parent].get(child, "?") == "?":
                self.namespaces[parent][child] = f"m{name}"
        for name in sorted(loaded, key=len, reverse=True):
            self._follow_star_imports(name, loaded[name])

    def _follow_star_imports(self, name: str, module: object) -> None:
        """Copy to `module` the names that only some builds have, from each module that it imports with ``*``."""
        for written in self._source(name).star_imports:
            origin = importlib.util.resolve_name(written, getattr(module, "__package__", None) or name)
            for member, entry in list(self.namespaces.get(origin, {}).items()):
                if entry == "?" and member[0] not in "_<":
                    self.namespaces[name].setdefault(member, "?")

    def _enqueue(self, kind: str, name: str, value: object, list_members: Callable[[str, Any], dict[str, str]]) -> str:
        while name in self.namespaces:
            name += "'"
        self.namespaces[name] = {}
        self._entries[id(value)] = (value, kind + name)
        self._pending.append((list_members, name, value))
        return kind + name

    def _source(self, module: object, suffix: str = ".py") -> Source:
        if not (isinstance(module, str) and _is_torch(module)):
            return Source()
        if (module, suffix) not in self._sources:
            package, *parts = module.split(".")
            path = _folder_of(package).joinpath(*parts)
            path = path / f"__init__{suffix}" if path.is_dir() else path.with_suffix(suffix)
            self._sources[module, suffix] = read_source(path)
        return self._sources[module, suffix]

    def _entry(self, value: Any) -> str:
        if _has_type(value, staticmethod) or _has_type(value, classmethod):
            value = value.__func__
        if id(value) not in self._entries:
            try:
                entry = self._describe(value)
            except Exception:  # a proxy that raises when it is inspected
                entry = "v"
            self._entries[id(value)] = (value, entry)
        return self._entries[id(value)][1]

    def _describe(self, value: Any) -> str:
        if _has_type(value, ModuleType):
            ours = _is_torch(value.__name__)
            return self._enqueue("m", value.__name__, value, self._module_members) if ours else "v"
        if _has_type(value, type):
            if type(value).__name__ == "tensortype":  # Types such as torch.FloatTensor copy Tensor's methods.
                return self._class_entry(self._torch.Tensor)
            return self._class_entry(value) if _is_torch(value.__module__) else "v"
        if _has_type(value, property):
            return "v" + self._deprecation(value.fget)
        if not callable(value):
            if type(value).__module__.startswith("torch.backends"):
                name = f"{type(value).__module__}:{type(value).__name__}()"
                if hasattr(type(value), "__getattr__"):
                    return self._enqueue("o", name, value, self._settings_members)
            return "v"
        if id(value) in self._is_operator and inspect.isroutine(value):
            return "f" + self._operators.signature(value.__name__) + self._deprecation(value)
        if _has_type(value, FunctionType) or "__wrapped__" in getattr(value, "__dict__", ()):
            if not _is_torch(value.__module__):
                return "v"
            # Functions such as F.max_pool2d forward to one of two functions with the same parameters. Use that
            # signature.
            dispatched = getattr(self._torch._jit_internal, "boolean_dispatched", {}).get(value)
            return "f" + signatures.of_python(dispatched["if_true"] if dispatched else value) + self._deprecation(value)
        if inspect.isroutine(value):
            return "f" + signatures.of_pybind(value)
        return "v"

    def _class_entry(self, cls: type) -> str:
        # "v" means that the class was only noted as a plain value, as classes from outside torch are. Its members are
        # not listed yet.
        if self._entries.get(id(cls), (None, "v"))[1] != "v":
            return self._entries[id(cls)][1]
        return self._enqueue("c", f"{cls.__module__}:{cls.__qualname__}", cls, self._class_members)

    def _deprecation(self, value: Any, *, docstring: bool = True) -> str:
        message = getattr(value, "__dict__", {}).get("__deprecated__")
        if isinstance(message, str):
            return "\t" + deprecations.replacement_in(message)
        source = self._source(getattr(value, "__module__", None))
        found = source.deprecated.get(getattr(value, "__qualname__", "?"))
        if found is None and docstring and value is not None:
            found = deprecations.from_docstring(getattr(value, "__name__", "?"), value.__doc__)
        return "" if found is None else f"\t{found}"

    def _module_members(self, name: str, module: Any) -> dict[str, str]:
        source = self._source(name)
        members = dict.fromkeys(source.bound.get("", ()), "?")
        # Also read the .pyi stubs, which cover every build, such as those for ROCm and macOS.
        if name.startswith("torch._C"):
            members.update(dict.fromkeys(self._source(name, ".pyi").bound.get("", ()), "?"))
        own = dict(getattr(module, "__dict__", {}))
        if type(module) is not ModuleType:
            members.update(dict.fromkeys(set(dir(type(module))) - set(dir(ModuleType)), "v"))
        members.update((member, self._entry(value)) for member, value in own.items() if member not in _IN_ANY_MODULE)
        members["<self>"] = "v" + (f"\t{source.deprecated['']}" if "" in source.deprecated else "")
        if source.set_from_outside:
            members["<set>"] = " ".join(sorted(source.set_from_outside))
        if hook := own.get("__getattr__") or getattr(type(module), "__getattr__", None):
            self._probe(module, hook, members)
        return members

    def _settings_members(self, name: str, settings: Any) -> dict[str, str]:
        members = dict.fromkeys(["<self>", *(set(dir(settings)) - set(dir(object)))], "v")
        self._probe(settings, type(settings).__getattr__, members)
        return members

    def _probe(self, holder: Any, hook: Any, members: dict[str, str]) -> None:
        """Find the names that `hook`, the ``__getattr__`` of `holder`, accepts, by trying every likely word."""
        try:
            is_open = hasattr(holder, _NO_SUCH_NAME)
        except Exception:
            is_open = True
        if is_open:
            members["<self>"] = "?"
            return
        # Keep only strings, since the `__dir__` of torchaudio 2.1 is faulty.
        words = {word for word in dir(holder) if isinstance(word, str)}
        words.update(member for member, entry in members.items() if entry == "?")
        with contextlib.suppress(OSError, TypeError):
            words.update(re.findall(r"[A-Za-z_]\w*", Path(inspect.getfile(hook)).read_text(encoding="utf-8")))
        for value in list(vars(holder).values()):
            if _has_type(value, dict):
                words.update(key for key in value if isinstance(key, str) and key.isidentifier())
            elif _has_type(value, ModuleType) or value is self._torch._C._VariableFunctions:
                words.update(dir(value))
        # Dotted keys of a configuration, such as "triton.cudagraphs", are reached through their first part.
        words.update(key.partition(".")[0] for key in vars(holder).get("_config", ()))
        for word in sorted(words):
            if members.get(word, "?") != "?" or word in _IN_ANY_MODULE:
                continue
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                try:
                    value = getattr(holder, word)
                except AttributeError:
                    continue
                except Exception:
                    members[word] = "?"
                    continue
            members[word] = self._entry(value)
            for message in (str(warning.message) for warning in caught):
                if "deprecated" in message and word in message and "\t" not in members[word]:
                    members[word] += "\t" + deprecations.replacement_in(message)

    def _class_members(self, name: str, cls: Any) -> dict[str, str]:
        source = self._source(cls.__module__)
        members = dict.fromkeys(source.bound.get(cls.__qualname__, ()), "?")
        members.update(dict.fromkeys(source.constructed.get(cls.__qualname__, ()), "a"))
        members.update(dict.fromkeys(vars(cls).get("__dataclass_fields__", ()), "a"))
        if str(cls.__module__).startswith("torch._C"):
            members.update(dict.fromkeys(self._source(cls.__module__, ".pyi").bound.get(cls.__name__, ()), "?"))
        members.update((member, self._entry(value)) for member, value in list(vars(cls).items()))
        for member in ("__module__", "__doc__", "__dict__", "__weakref__", "__annotations__", "_abc_impl"):
            members.pop(member, None)
        # A class also has the attributes of its metaclass.
        ancestors = [base for base in (*cls.__mro__[1:], *type(cls).__mro__) if base not in (object, type)]
        if ancestors:
            members["<bases>"] = " ".join(self._class_entry(base)[1:] for base in ancestors)
        deprecation = self._deprecation(cls) or self._deprecation(vars(cls).get("__init__"), docstring=False)
        members["<self>"] = "v" + deprecation
        if type(cls).__call__ is type.__call__ or type(cls).__name__ == "pybind11_type":
            makers = [self._entry(maker).partition("\t")[0] for maker in (cls.__init__, cls.__new__)]
            known = [maker for maker in makers if maker[0] == "f" and maker != "f?" and not maker.endswith("**")]
            # A class's own __new__ may return an object of another class, so that __init__ does not run. If both
            # methods have specific signatures, record one only if they agree.
            if cls.__init__ is object.__init__ and cls.__new__ is object.__new__:
                members["<call>"] = "f" + signatures.NO_ARGUMENTS
            elif known and (len(known) == 1 or makers[0] == makers[1]):
                members["<call>"] = known[0]
            elif makers[0][0] == "f" and not known:
                members["<call>"] = makers[0]
        return members


def _import(name: str) -> bool:
    parent_name, _, child = name.rpartition(".")
    try:
        parent = vars(importlib.import_module(parent_name or name))
        before = parent.get(child)
        importlib.import_module(name)
    except (Exception, SystemExit):  # for example, the module needs a package that is not installed
        return False
    # Importing the submodule may have replaced a function of the same name in the parent. Restore it.
    if before is not None:
        parent[child] = before
    return True


def main(output: str, progress: str, *skipped: str) -> None:
    """Write the API of the installed torch to the file `output` as JSON, without importing the modules `skipped`.

    The file `progress` names the module being imported, so that the parent process can skip it after a crash.
    """
    warnings.simplefilter("ignore")
    sys.argv[1:] = []
    torch: Any = importlib.import_module("torch")
    failed = []
    versions = {}

    def imports(name: str) -> bool:
        Path(progress).write_text(name, encoding="utf-8")
        return name not in skipped and not _NOT_IMPORTED.search(name) and _import(name)

    for package in _PACKAGES:
        if imports(package):
            versions[package] = str(getattr(sys.modules[package], "__version__", ""))
            failed += [name for name in module_names(_folder_of(package), package) if not imports(name)]
        else:  # Leave out the modules that a failed import left behind.
            for name in [name for name in sys.modules if name.partition(".")[0] == package]:
                del sys.modules[name]
    Path(progress).unlink()
    walker = Walker(torch)
    walker.walk(failed)
    folder = _folder_of("torch")
    namespaces = walker.namespaces | native.operators(torch) | native.headers(folder) | native.declarations(folder)
    for package, version in versions.items():
        namespaces[package]["<version>"] = f"v{version}"
    recording = {"torch": versions["torch"], "namespaces": namespaces}
    Path(output).write_text(json.dumps(recording), encoding="utf-8")
    # Skip Python's normal shutdown, since some modules leave threads and exit handlers that hang or crash.
    os._exit(0)
