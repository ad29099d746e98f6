"""Finding out, while `fit` plans, whether it is safe to recompute a submodule by calling it a second time.

`_rerun_state.py` undoes what the second call does to the submodule's attributes, small buffers and arguments. Any other
change, such as one to a global counter or to a batch norm that the submodule only borrows, would happen twice in each
training step. So `fit` compares the state before and after each second call of a trial step.
"""

from collections.abc import Callable

from torch import nn

from .._errors import RecomputeError
from .guard import Facts
from .lessons import CallFollower
from .named_state import NamedState
from .state import State


class SideEffectCheck(CallFollower):
    """Follows one call of the submodule `block`, and raises `RecomputeError` if its second call has a side effect."""

    is_strict = True

    def __init__(self, facts: Facts, flops: dict[str, int], block: str, state: State, named: NamedState) -> None:
        super().__init__(facts, flops, block)
        self._state, self._named = state, named
        self._watches: list[Callable[[], bool]] = []

    def called(self, module: nn.Module, arguments: object) -> None:
        self._named.add_call(module, arguments)

    def rerun_began(self) -> None:
        super().rerun_began()
        self._watches = [self._state.watch(), self._named.watch()]

    def rerun_ended(self) -> None:
        super().rerun_ended()
        watches, self._watches = self._watches, []
        if self._facts.repeats_a_write or any(has_changed() for has_changed in watches):
            raise RecomputeError(f"calling {self._block} a second time has a side effect")
