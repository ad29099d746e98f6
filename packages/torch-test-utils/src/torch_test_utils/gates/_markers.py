"""Parses a test's markers into `Gate` objects (version-dependent skips and xfails) and hardware requirements."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pytest

from .._common.gate import Gate, GateError, link_to
from .._common.gate_settings import read_settings
from .._common.registry import DEFAULT_NAME, Registry, load_registry
from .._common.text import shown
from .._core.results import GateRecord
from ._parameters import parameters_of

SIGNATURES = {
    "torch_xfail": "torch_xfail(spec, *, issue, raises=(AssertionError, RuntimeError), match=None, reason=None, "
    "device=None, platform=None, python=None, strict=True)",
    "torch_skip": "torch_skip(spec, *, reason, issue=None, device=None, platform=None, python=None)",
    "upstream": "upstream(issue, *, case=None)",
    "requires_cuda": "requires_cuda",
    "requires_gpus": "requires_gpus(n)",
    "skip_on_rocm": "skip_on_rocm(reason=None)",
}
PURPOSES = {
    "torch_xfail": "the test must fail on these torch versions, in this way.",
    "torch_skip": "skip the test on these torch versions.",
    "upstream": "gate the test as the registry of upstream issues says.",
    "requires_cuda": "skip the test unless torch has a GPU.",
    "requires_gpus": "skip the test unless torch has at least n GPUs.",
    "skip_on_rocm": "skip the test on a ROCm build of torch.",
}
_CONDITIONS = ("device", "platform", "python")
_REGISTRY = pytest.StashKey[Registry]()
_SELECTED = pytest.StashKey[list[Gate]]()
_PLACE = pytest.StashKey[str]()


@dataclass(frozen=True)
class Needs:
    """The hardware that a test requires, according to its markers."""

    gpus: int = 0
    not_on_rocm: str | None = None
    """The reason from the test's ``skip_on_rocm`` marker, or None if it has no such marker."""


def registry_of(config: pytest.Config) -> Registry:
    if _REGISTRY not in config.stash:
        chosen = config.getini("torch_registry")
        path = config.rootpath / (chosen or DEFAULT_NAME)
        name = shown(path, config.invocation_params.dir)
        config.stash[_REGISTRY] = load_registry(path, name) if chosen or path.exists() else Registry(name, exists=False)
    return config.stash[_REGISTRY]


def gates_of(item: pytest.Item) -> list[Gate]:
    """Return every gate on the test ``item``, from its markers or from the registry's test patterns.

    Gates for other torch versions, platforms or devices are included.
    """
    gates = []
    for node, mark in item.iter_markers_with_node():
        if mark.name in ("torch_xfail", "torch_skip", "upstream"):
            with _reading(node, mark) as place:
                gates.append(_gate(mark, place, item.config))
    registry = registry_of(item.config)
    # Cache the result, since this function is called again in each phase of the test.
    if registry.selecting_gates and _SELECTED not in item.stash:
        item.stash[_SELECTED] = registry.gates_selecting(item.nodeid, parameters_of(item))
    return gates + [gate for gate in item.stash.get(_SELECTED, []) if gate not in gates]


def record_of(gate: Gate, item: pytest.Item) -> GateRecord:
    if not gate.registered:
        return GateRecord.of(gate, None)
    is_marked = any(_arguments(mark, "issue").get("issue") == gate.issue for mark in item.iter_markers("upstream"))
    return GateRecord.of(gate, "marker" if is_marked or gate.selector is None else "selector")


def needs_of(item: pytest.Item) -> Needs:
    gpus, not_on_rocm = 0, None
    for node, mark in item.iter_markers_with_node():
        if mark.name == "requires_cuda":
            with _reading(node, mark):
                if mark.args or mark.kwargs:
                    raise GateError("it takes no arguments; for several GPUs use requires_gpus(n)")
            gpus = max(gpus, 1)
        elif mark.name == "requires_gpus":
            with _reading(node, mark):
                arguments = _arguments(mark, "n")
                if list(arguments) != ["n"] or type(arguments["n"]) is not int or arguments["n"] < 1:
                    raise GateError("it takes the number of GPUs, as in requires_gpus(2)")
            gpus = max(gpus, arguments["n"])
        elif mark.name == "skip_on_rocm":
            with _reading(node, mark):
                not_on_rocm = read_settings(_arguments(mark, "reason"), ["reason"]).get("reason", "not for ROCm")
    return Needs(gpus, not_on_rocm)


def _gate(mark: pytest.Mark, place: str, config: pytest.Config) -> Gate:
    if mark.name == "upstream":
        values = _values(mark, required=("issue",), optional=("case",))
        return registry_of(config).gate(values["issue"], values.get("case"))
    if mark.name == "torch_skip":
        values = _values(mark, required=("spec", "reason"), optional=("issue", *_CONDITIONS))
    else:
        values = _values(
            mark, required=("spec", "issue"), optional=("raises", "match", "reason", "strict", *_CONDITIONS)
        )
    action = mark.name.removeprefix("torch_")
    return Gate(place, action, torch=values.pop("spec"), url=link_to(values.get("issue")), **values)


def _values(mark: pytest.Mark, required: tuple[str, ...], optional: tuple[str, ...]) -> dict[str, Any]:
    values = read_settings(_arguments(mark, required[0]), required + optional)
    for name in required:
        if name not in values:
            raise GateError(f"{name} is missing; write {SIGNATURES[mark.name]}")
    return values


def _arguments(mark: pytest.Mark, first: str) -> dict[str, Any]:
    if len(mark.args) + (first in mark.kwargs) > 1:
        raise GateError(f"only {first} may be given without its name; write {SIGNATURES[mark.name]}")
    arguments = dict(zip([first], mark.args, strict=False)) | dict(mark.kwargs)
    return {name: value for name, value in arguments.items() if value is not None}


@contextmanager
def _reading(node: Any, mark: pytest.Mark) -> Iterator[str]:
    """Yield the ``file:line`` of ``node``, which carries ``mark``, and prefix it to any GateError from the block."""
    place = _place_of(node)
    try:
        yield place
    except GateError as error:
        raise GateError(f"{place}: {mark.name} on {getattr(node, 'originalname', node.name)}: {error}") from error


def _place_of(node: Any) -> str:
    if _PLACE not in node.stash:  # Cache the result, since finding the line of a class means parsing its whole file.
        line = node.reportinfo()[1] if isinstance(node, pytest.Item | pytest.Class) else None
        path = shown(node.path, node.config.invocation_params.dir)
        node.stash[_PLACE] = path if line is None or line < 0 else f"{path}:{line + 1}"
    return str(node.stash[_PLACE])
