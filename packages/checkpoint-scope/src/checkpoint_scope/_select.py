"""Choosing submodules by class, name glob or predicate: the `to` argument of `apply` and `fit`."""

import difflib
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from ._options import accepts, as_tuple

#: A class, a glob for the names of `named_modules()`, or a predicate `to(module)` or `to(name, module)`.
Selector = type[nn.Module] | str | Callable[..., Any]


def choose(model: nn.Module, to: Selector | Iterable[Selector]) -> dict[str, nn.Module]:
    """Return the outermost submodules that `to` matches, keyed by name. A module with several names appears once."""
    selectors = as_tuple(to)
    if not selectors:
        raise ValueError("there is nothing to match: pass a class, a name glob or a predicate as `to`")
    modules = dict(model.named_modules(remove_duplicate=False))
    matched: set[str] = set()
    for selector in selectors:
        matches = _matcher(selector)
        paths = {path for path, module in modules.items() if matches(path, module)}
        if not paths:
            raise ValueError(_no_match(selector, modules))
        matched |= paths
    chosen: dict[nn.Module, str] = {}
    # `within` is the name prefix of the module chosen last, whose descendants are skipped. One prefix is enough,
    # because `named_modules` lists a module's descendants right after it.
    within: tuple[str, ...] = ()
    for path, module in modules.items():
        if path in matched and has_forward(module) and not path.startswith(within):
            chosen.setdefault(module, path)
            within = (f"{path}." if path else "",)
    if not chosen:
        first = next(path for path in modules if path in matched)
        children = f"{first}.*" if first else "*"
        raise ValueError(f"{first!r} has no forward to put in a scope. To choose the modules in it, use {children!r}")
    return {path: module for module, path in chosen.items()}


def has_forward(module: nn.Module) -> bool:
    """Return whether `module` defines `forward`. A container such as `nn.ModuleList` does not, and is never called."""
    # The default is for scripted modules, whose class has no `forward` attribute.
    return getattr(type(module), "forward", None) is not nn.Module.forward


def _matcher(selector: Any) -> Callable[[str, nn.Module], Any]:
    if isinstance(selector, str):
        return lambda path, module: fnmatchcase(path, selector) and (path != "" or selector == "")
    if isinstance(selector, type):
        return lambda path, module: isinstance(module, selector)
    if callable(selector) and not isinstance(selector, nn.Module):
        if accepts(selector, 1):
            return lambda path, module: selector(module)
        if accepts(selector, 2):
            return selector  # type: ignore[no-any-return]
    shown = f"an instance of {type(selector).__name__}" if isinstance(selector, nn.Module) else repr(selector)
    raise TypeError(f"`to` takes a class, a name glob, or a predicate of (module) or (name, module), not {shown}")


def _no_match(selector: Any, modules: dict[str, nn.Module]) -> str:
    classes = list(dict.fromkeys(type(module).__name__ for module in modules.values()))
    paths = [path for path in modules if path]
    wanted = selector if isinstance(selector, str) else getattr(selector, "__name__", repr(selector))
    globs = [".".join("*" if part.isdigit() else part for part in path.split(".")) for path in paths]
    names = list(dict.fromkeys(globs if "*" in wanted else paths))
    near = [repr(path) for path in names if path.endswith(f".{wanted}")][:3]
    near = near or [repr(path) for path in difflib.get_close_matches(wanted, names)]
    near += [f"the class {name}" for name in difflib.get_close_matches(wanted, classes)]
    if near:
        hint = f"Did you mean {' or '.join(near)}?"
    else:
        hint = f"It has the classes {', '.join(classes[:12])} and the names {', '.join(map(repr, names[:8]))}."
    return f"{wanted!r} matches no submodule of {classes[0]}. {hint}"
