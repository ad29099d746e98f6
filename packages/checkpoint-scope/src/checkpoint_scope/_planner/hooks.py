"""Putting a plan's hooks on a model, and taking off those of an earlier plan."""

from collections.abc import Mapping

from torch import nn

from .._apply import ApplyHandle, add_scopes, has_rule
from .._calls import RuleForCall
from .._torch.modules import forward_hook_tables
from .functions import PlanOptions


def install(model: nn.Module, rules: Mapping[str, RuleForCall], location: str) -> ApplyHandle:
    """Give each named submodule a scope that follows its rule."""
    modules = {name: model.get_submodule(name) for name in rules}
    scopes = {module: PlanOptions(location, name or type(module).__name__) for name, module in modules.items()}
    return add_scopes(model, tuple(rules), scopes, {modules[name]: rule for name, rule in rules.items()})


def uninstall(model: nn.Module) -> None:
    """Take off the hooks of all plans. They are looked for on the model, since a copy has hooks but no handle."""
    for module in model.modules():
        for key in _plan_keys(module):
            for table in forward_hook_tables(module).values():
                table.pop(key, None)
    ApplyHandle((), [], model.modules()).remove()


class EarlierPlan:
    """Remembers the hooks of the plan that a model has, if it has one."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._tables = [
            (module, name, table, dict(table))
            for module in filter(_plan_keys, model.modules())
            for name, table in forward_hook_tables(module).items()
        ]

    def put_back(self) -> None:
        """Replace any later plan with it. Safe to repeat."""
        uninstall(self._model)
        for module, name, table, entries in self._tables:
            table.clear()
            table.update(entries)
            setattr(module, name, table)


def _plan_keys(module: nn.Module) -> set[int]:
    return {key for table in forward_hook_tables(module).values() for key, hook in table.items() if has_rule(hook)}
