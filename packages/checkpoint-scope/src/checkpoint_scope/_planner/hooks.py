"""Putting a plan's hooks on a model, and taking off those of an earlier plan."""

from collections.abc import Iterable, Mapping, Set

from torch import nn

from .. import _compiled
from .._apply import ApplyHandle, add_scopes, belongs_to_plan
from .._calls import RuleForCall
from .._select import has_forward
from .._torch.modules import forward_hook_tables
from .functions import PlanOptions


def install(
    model: nn.Module, rules: Mapping[str, RuleForCall], location: str, *, fit_whole: bool, called_again: Set[str]
) -> ApplyHandle:
    """Add hooks that run each submodule named in `rules` in a checkpoint scope, which recomputes what its rule says.

    `fit_whole` tells whether the budget still holds if the submodules are compiled later, and so are recomputed
    entirely. The submodules named in `called_again` get no scope. Backward recomputes them by calling them again.
    """
    modules = {name: model.get_submodule(name) for name in rules}
    scopes = {module: PlanOptions(location, name or type(module).__name__) for name, module in modules.items()}
    again, parents = {modules[name] for name in called_again}, {}
    for parent, names in _parents(model, rules).items():
        own = frozenset(name for name in names if again and parent.get_submodule(name) in again)
        parents[parent] = _compiled.Blocks(tuple(names), fit_whole, own)
    return add_scopes(model, tuple(rules), scopes, {modules[name]: rule for name, rule in rules.items()}, parents)


def _parents(model: nn.Module, blocks: Iterable[str]) -> dict[nn.Module, dict[str, None]]:
    """Return the modules that need a hook to detect whether the submodules named in `blocks` were compiled later.

    Each returned module is mapped to the relative names of the submodules that it must check. The hook goes on the
    model and also on each submodule's nearest ancestor that has a `forward`, because a step may call only one of the
    two.

    The names include the siblings of `blocks`. The plan's peak was measured with nothing compiled, so if the plan has
    to fall back to running its submodules uncompiled, their siblings must run uncompiled too.
    """
    parents: dict[nn.Module, dict[str, None]] = {}
    for container in dict.fromkeys(name.rpartition(".")[0] for name in blocks if name):
        caller = container
        while caller and not has_forward(model.get_submodule(caller)):
            caller = caller.rpartition(".")[0]
        for parent in {"", caller}:
            path = container.removeprefix(parent)
            siblings = (f"{path}.{key}".lstrip(".") for key, _ in model.get_submodule(container).named_children())
            parents.setdefault(model.get_submodule(parent), {}).update(dict.fromkeys(siblings))
    return parents


def uninstall(model: nn.Module) -> None:
    """Remove the hooks of any plan from `model`.

    The hooks are found by searching the submodules, because a deep copy of a planned model has the hooks but no handle
    with which to remove them.
    """
    for module in model.modules():
        for key in _plan_keys(module):
            for table in forward_hook_tables(module).values():
                table.pop(key, None)
    ApplyHandle((), [], model.modules()).remove()
    _compiled.leave(model)


class EarlierPlan:
    """A backup of the hooks of the plan that a model already has, so that they can be restored if a new plan fails."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._tables = [
            (module, name, table, dict(table))
            for module in filter(_plan_keys, model.modules())
            for name, table in forward_hook_tables(module).items()
        ]

    def put_back(self) -> None:
        """Restore the backed-up hooks, in place of those of any newer plan. It is safe to call this twice."""
        uninstall(self._model)
        for module, name, table, entries in self._tables:
            table.clear()
            table.update(entries)
            setattr(module, name, table)


def _plan_keys(module: nn.Module) -> set[int]:
    return {
        key for table in forward_hook_tables(module).values() for key, hook in table.items() if belongs_to_plan(hook)
    }
