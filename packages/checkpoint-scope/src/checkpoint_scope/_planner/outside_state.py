"""Finding out whether a submodule changes state outside itself, such as a global counter or a class attribute.

A plan may recompute a submodule by calling it a second time in backward. `_rerun.py` undoes what that call does to the
submodule and to its arguments. Any other change would happen twice, so `fit` does not call such a submodule again.
"""

from collections.abc import Iterable
from functools import partial
from types import FunctionType, MethodType

import torch
from torch import nn

from .._snapshot import Snapshot
from .._torch.modules import forward_hooks_of
from .._torch.tensors import version_of
from .._variables import Variable, reach_of


class OutsideState:
    """A record of the variables and objects that the code of `modules` refers to by name.

    That code is the methods and forward hooks of `modules` and their submodules, the functions that they hold as
    attributes, and the `forward` of each custom autograd Function that any of those names.
    """

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        parts = [part for module in modules for part in module.modules()]
        kinds = {kind for part in parts for kind in type(part).__mro__ if not kind.__module__.startswith("torch.")}
        self._classes = {kind: dict(vars(kind)) for kind in kinds - {object}}
        namespaces = [*self._classes.values(), *map(vars, parts)]
        pending: list[object] = [each for names in namespaces for each in names.values() if _is_function(each)]
        pending += [hook for part in parts for hook in forward_hooks_of(part)]
        objects: list[object] = []
        self._variables: list[Variable] = []
        while pending:
            found, variables = reach_of(pending.pop())
            self._variables += variables
            objects += found
            for each in found:
                if isinstance(each, type) and issubclass(each, torch.autograd.Function) and each not in self._classes:
                    self._classes[each] = dict(vars(each))
                    pending.append(each.forward)
        objects += [value for members in self._classes.values() for value in members.values()]
        self._snapshot = Snapshot((), objects)
        self._versions = [(each, version_of(each)) for each in self._snapshot.tensors if not each.is_inference()]

    def is_changed(self) -> bool:
        return (
            self._snapshot.is_changed()
            or any(variable.read() is not variable.value for variable in self._variables)
            or any(version_of(tensor) != version for tensor, version in self._versions)
            or any(vars(kind).get(name) is not old for kind, own in self._classes.items() for name, old in own.items())
        )


def _is_function(value: object) -> bool:
    return type(value) in (FunctionType, MethodType, partial)
