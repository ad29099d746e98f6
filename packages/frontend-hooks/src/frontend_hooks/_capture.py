"""`capture`, which records the arguments and results of calls to submodules."""

import contextlib
import difflib
import fnmatch
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

from . import _torch
from ._api import add_hook
from ._chain import Args, Entry, Kwargs


class _HasNamedModules(Protocol):
    def named_modules(self) -> Iterable[tuple[str, Any]]: ...


class Inputs(NamedTuple):
    """The arguments of one call."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Capture(Mapping[str, list[Any]]):
    """The calls that `capture` has recorded, by submodule name. `record[name]` is short for `record.outputs[name]`."""

    def __init__(self, names: list[str], inputs: bool) -> None:
        self.outputs: dict[str, list[Any]] = {name: [] for name in names}
        """For each submodule's name, the result of each of its calls, in the order in which the calls returned."""
        self._inputs: dict[str, list[Inputs]] | None = {name: [] for name in names} if inputs else None

    @property
    def inputs(self) -> dict[str, list[Inputs]]:
        """For each submodule's name, the arguments of each of its calls, in the order in which the calls began."""
        if self._inputs is None:
            raise AttributeError("Inputs were not recorded. Pass inputs=True to capture().")
        return self._inputs

    def __getitem__(self, name: str) -> list[Any]:
        return self.outputs[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.outputs)

    def __len__(self) -> int:
        return len(self.outputs)

    def __repr__(self) -> str:
        return f"<Capture, calls: { ({name: len(calls) for name, calls in self.outputs.items()}) }>"


def capture(
    root: _HasNamedModules, *patterns: str, inputs: bool = False, transform: Callable[[Any], Any] | None = None
) -> contextlib.AbstractContextManager[Capture]:
    """Return a context manager that records each call of the submodules whose names match one of `patterns`.

    Args:
        root: Any object with a ``named_modules()`` that yields ``(name, module)``.
        *patterns: Case-sensitive `fnmatch` patterns for whole names. ``*`` matches dots too; ``""`` is the root.
        inputs: Record the arguments as well as the results.
        transform: A function that is called on each result and argument, for example to make a detached copy. Its
            return value is recorded instead. Without it the values themselves are kept, so a later in-place change
            shows in the record.

    Raises:
        ValueError: If no pattern is given, or a pattern matches nothing.
    """
    if transform is not None and not callable(transform):
        raise TypeError(f"transform must be callable, but it is of type {type(transform).__name__}.")
    return _recording(root, _select(root, patterns), inputs, transform or _unchanged)


@contextlib.contextmanager
def _recording(
    root: _HasNamedModules, modules: dict[str, object], inputs: bool, transform: Callable[[Any], Any]
) -> Iterator[Capture]:
    record = Capture(list(modules), inputs)
    with contextlib.ExitStack() as stack:
        for name, module in modules.items():
            entries = [Entry("post", _output_recorder(record.outputs[name], transform), copied=False)]
            if inputs:
                entries.append(Entry("pre", _input_recorder(record.inputs[name], transform), copied=False))
            try:
                for entry in entries:
                    stack.enter_context(add_hook(module, "__call__", entry))
            except TypeError as error:
                raise TypeError(f"Cannot capture {name!r}; narrow the patterns to leave it out. {error}") from error
        for layer in _fused_parents(root, modules):
            stack.enter_context(add_hook(layer, "__call__", Entry("post", _keep_unfused, copied=False)))
        yield record


def _fused_parents(root: _HasNamedModules, modules: dict[str, object]) -> list[object]:
    """Return the ``TransformerEncoderLayer``s that contain one of `modules`.

    In inference, such a layer may run as one fused kernel and never call its submodules, so their hooks would not run.
    """
    chosen = set(map(id, modules.values()))
    layers = [module for _, module in root.named_modules() if _torch.fuses_submodules(type(module))]
    return [layer for layer in layers if not chosen.isdisjoint(map(id, layer.modules()))]


def _keep_unfused(module: object, args: Args, kwargs: Kwargs, result: Any) -> None:
    """Do nothing. Merely having a hook makes a ``TransformerEncoderLayer`` call its submodules, not a fused kernel."""


def _unchanged(value: Any) -> Any:
    return value


def _output_recorder(calls: list[Any], transform: Callable[[Any], Any]) -> Callable[..., None]:
    def record_output(module: object, args: Args, kwargs: Kwargs, result: Any) -> None:
        calls.append(transform(result))

    return record_output


def _input_recorder(calls: list[Inputs], transform: Callable[[Any], Any]) -> Callable[..., None]:
    def record_inputs(module: object, args: Args, kwargs: Kwargs) -> None:
        calls.append(Inputs(tuple([transform(x) for x in args]), {key: transform(x) for key, x in kwargs.items()}))

    return record_inputs


def _select(root: _HasNamedModules, patterns: tuple[str, ...]) -> dict[str, object]:
    if not callable(getattr(root, "named_modules", None)):
        raise TypeError(f"capture() needs an object with named_modules(), and {type(root).__name__} has none.")
    if not patterns:
        raise ValueError("capture() needs at least one name pattern, such as 'layers.*.mlp', or '*' for everything.")
    # By default `named_modules` lists a shared submodule only once. A pattern should match it under either name.
    options = {"remove_duplicate": False} if _takes(root.named_modules, "remove_duplicate") else {}
    modules = {name: module for name, module in root.named_modules(**options) if callable(module)}
    matched: set[str] = set()
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"Each pattern must be a string and an argument of its own, but one is {pattern!r}.")
        names = [name for name in modules if name == pattern or fnmatch.fnmatchcase(name, pattern)]
        if not names:
            near = difflib.get_close_matches(pattern, modules, n=5, cutoff=0)
            advice = f"The nearest names are {', '.join(map(repr, near))}." if near else "It has none."
            raise ValueError(f"The pattern {pattern!r} matches no callable module of {type(root).__name__}. {advice}")
        matched.update(names)
    return {name: module for name, module in modules.items() if name in matched}


def _takes(function: Callable[..., Any], parameter: str) -> bool:
    try:
        return parameter in inspect.signature(function).parameters
    except ValueError:  # a function written in C may have no signature
        return False
