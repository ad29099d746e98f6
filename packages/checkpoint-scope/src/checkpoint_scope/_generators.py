"""Saving and restoring the states of the global random generators of torch, Python and numpy."""

import pickle
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor


class _Generator(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], object]


class RandomStates:
    """The states that the global generators have when this object is made."""

    def __init__(self, generators: Iterable[_Generator] | None = None) -> None:
        self._states = {each: each.read() for each in (_all() if generators is None else generators)}

    def again(self) -> "RandomStates":
        """Return the current states of the same generators."""
        return RandomStates(self._states)

    def rewind(self) -> None:
        for generator, state in self._states.items():
            generator.write(state)

    def is_changed(self) -> bool:
        return not all(are_equal(generator.read(), state) for generator, state in self._states.items())

    def forget_unused(self) -> None:
        """Stop tracking the generators of Python and numpy if nothing has drawn from them.

        Another thread, such as a data loader, may use them. It would get the same numbers twice if we rewound them.
        """
        for generator, state in list(self._states.items()):
            if not isinstance(state, Tensor) and are_equal(generator.read(), state):
                del self._states[generator]


def are_equal(first: Any, second: Any) -> bool:
    """Compare two states of a generator. `==` cannot, because a state may contain arrays."""
    return torch.equal(first, second) if isinstance(first, Tensor) else pickle.dumps(first) == pickle.dumps(second)


def _all() -> Iterator[_Generator]:
    yield _Generator(torch.get_rng_state, torch.set_rng_state)
    yield _Generator(random.getstate, random.setstate)
    if (numpy := sys.modules.get("numpy")) is not None:
        yield _Generator(numpy.random.get_state, numpy.random.set_state)
    for name in ("cuda", "xpu", torch._C._get_privateuse1_backend_name()):
        backend: Any = getattr(torch, name, None)
        if hasattr(backend, "get_rng_state") and getattr(backend, "is_initialized", lambda: True)():
            for index in range(backend.device_count()):
                yield _Generator(partial(backend.get_rng_state, index), partial(backend.set_rng_state, device=index))
    if torch.backends.mps.is_available():
        yield _Generator(torch.mps.get_rng_state, torch.mps.set_rng_state)
