"""Saves, restores and compares the state that a training step changes: parameters, buffers, gradients and RNGs.

This module imports torch, so other modules import it inside the functions that need it.
"""

from __future__ import annotations

import copy
import dataclasses
import pickle
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from .._torch_compat import accelerators

Params: TypeAlias = nn.Module | Tensor | Iterable[nn.Module | Tensor]

_LISTED = 10


class StepState:
    """The tensors and random generators of the two training steps being compared: variant 0 is `a`, and 1 is `b`."""

    def __init__(self, params: Params, params_b: Params | None, generators: Iterable[torch.Generator]) -> None:
        first = _owners(params, "params")
        self._owners = (first, first if params_b is None else _owners(params_b, "params_b"))
        a, b = (_named_tensors(owners) for owners in self._owners)
        if len(a) != len(b):
            raise ValueError(f"params holds {len(a)} parameters and buffers, but params_b holds {len(b)}.")
        self.has_params = bool(first)
        self._names = (list(a), list(b))
        self._saved = [(tensor, tensor.detach().clone()) for tensor in {*a.values(), *b.values()}]
        self._buffers = [
            (module, name, buffer)
            for owner in (*self._owners[0].values(), *self._owners[1].values())
            if isinstance(owner, nn.Module)
            for module in owner.modules()
            for name, buffer in module.named_buffers(recurse=False)
        ]
        self._sources = _random_sources(generators)

    @contextmanager
    def fresh(self) -> Iterator[None]:
        """Clear the gradients, run the block, and then undo all that it did to this state."""
        gradients = [tensor.grad for tensor, _ in self._saved]
        states = [get() for get, _ in self._sources.values()]
        # Set the RNG states even though they are unchanged. Setting a CUDA generator's state makes cuDNN reseed the
        # dropout of its RNNs. Every later run starts after such a reseed, so the first run must too, or its dropout
        # masks would differ.
        self._set_random_states(states)
        for tensor, _ in self._saved:
            tensor.grad = None
        try:
            yield
        finally:
            for module, name, buffer in self._buffers:  # The step may have replaced a buffer with a new tensor.
                setattr(module, name, buffer)
            for (tensor, value), gradient in zip(self._saved, gradients, strict=True):
                if (tensor.shape, tensor.dtype) != (value.shape, value.dtype):
                    tensor.data = value.clone()
                elif not _equal(tensor, value):
                    tensor.data.copy_(value)
                tensor.grad = gradient
            self._set_random_states(states)

    def _set_random_states(self, states: list[Any]) -> None:
        for (_, put), state in zip(self._sources.values(), states, strict=True):
            put(state)

    def values(self, variant: int, output: object) -> dict[str, object]:
        """Return copies of ``output`` and of the gradients, parameters and buffers of ``variant``, keyed by name."""
        values = dict(_leaves("output", output))
        # The step may have registered new buffers. We have no initial value for those, so they are not compared.
        tensors = _named_tensors(self._owners[variant])
        for name, own_name in zip(self._names[0], self._names[variant], strict=True):
            tensor = tensors.get(own_name)
            values.update(_leaves(f"gradient of {name}", None if tensor is None else tensor.grad))
            values.update(_leaves(f"value of {name}", tensor))
        return values

    def random_state(self) -> dict[str, object]:
        """Return the state of each random generator, in a form that can be compared with `==`."""
        states = {name: get() for name, (get, _) in self._sources.items()}
        return {name: s.tolist() if isinstance(s, Tensor) else pickle.dumps(s) for name, s in states.items()}


def differences(a: Mapping[str, object], b: Mapping[str, object], *, rtol: float, atol: float) -> list[str]:
    """Return a message for each value that differs between ``a`` and ``b``, two results of `StepState.values`."""
    problems = [f"{name} comes only from {'a' if name in a else 'b'}" for name in sorted(a.keys() ^ b.keys())]
    for name in a:
        if name in b and (difference := _difference(a[name], b[name], rtol, atol)):
            problems.append(f"{name} differs: {difference}")
    if len(problems) > _LISTED:
        problems[_LISTED:] = [f"and {len(problems) - _LISTED} more differences"]
    return problems


def _difference(a: Any, b: Any, rtol: float, atol: float) -> str | None:
    if not all(isinstance(value, float | complex) or hasattr(value, "__array__") for value in (a, b)):
        same = not hasattr(a, "__array__") and not hasattr(b, "__array__") and a == b
        return None if same else f"a gives {_brief(a)}, b gives {_brief(b)}"
    try:
        torch.testing.assert_close(b, a, rtol=rtol, atol=atol, equal_nan=True)
    except (AssertionError, TypeError) as error:
        return "\n  ".join(filter(None, str(error).splitlines()))
    return None


def _brief(value: object) -> str:
    return f"a tensor of shape {list(value.shape)}" if isinstance(value, Tensor) else repr(value)


def _equal(a: Tensor, b: Tensor) -> bool:
    return _difference(a.detach(), b, 0.0, 0.0) is None


def _leaves(name: str, value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, Tensor):
        yield name, value.detach().clone()
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _leaves(f"{name}[{key!r}]", item)
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _leaves(f"{name}[{index}]", item)
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from _leaves(f"{name}.{field.name}", getattr(value, field.name))
    elif value is not None and type(value).__eq__ is object.__eq__ and not callable(value):
        raise TypeError(
            f"{name} has type {type(value).__name__}, which cannot be compared. Return its tensors instead."
        )
    else:
        yield name, copy.copy(value)


def _owners(params: Params, argument: str) -> dict[str, nn.Module | Tensor]:
    """Validate ``params``, and return its modules and tensors keyed by names for messages, such as ``params[0]``."""
    if isinstance(params, nn.Module | Tensor):
        owners = {"params": params}
    else:
        owners = {f"params[{index}]": owner for index, owner in enumerate(params)}
    if not owners and isinstance(params, Iterator):
        raise ValueError(f"{argument} is an empty iterator, perhaps a used one. For no gradients, pass ().")
    for owner in owners.values():
        if not isinstance(owner, nn.Module | Tensor):
            raise TypeError(f"{argument} takes modules and tensors, but holds a {type(owner).__name__}.")
        if isinstance(owner, Tensor) and not owner.is_leaf:
            raise ValueError(f"{argument} holds a tensor that is not a leaf, so backward gives it no gradient.")
    return owners


def _named_tensors(owners: Mapping[str, nn.Module | Tensor]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for prefix, owner in owners.items():
        if isinstance(owner, Tensor):
            tensors[prefix] = owner
        else:
            tensors.update(owner.named_parameters(prefix))
            tensors.update(owner.named_buffers(prefix))
    return tensors


def _random_sources(
    generators: Iterable[torch.Generator],
) -> dict[str, tuple[Callable[[], Any], Callable[[Any], object]]]:
    """Return functions that get and set the state of each random generator."""
    sources: dict[str, tuple[Callable[[], Any], Callable[[Any], object]]] = {
        "torch on cpu": (torch.get_rng_state, torch.set_rng_state),
        "Python's random": (random.getstate, random.setstate),
    }
    if numpy := sys.modules.get("numpy"):
        sources["numpy"] = (numpy.random.get_state, numpy.random.set_state)
    for kind in accelerators():
        module = getattr(torch, kind)
        if kind == "mps":
            sources["torch on mps"] = (module.get_rng_state, module.set_rng_state)
        elif hasattr(module, "get_rng_state"):
            for index in range(module.device_count()):
                get, put = partial(module.get_rng_state, index), partial(module.set_rng_state, device=index)
                sources[f"torch on {kind}:{index}"] = (get, put)
    for index, generator in enumerate(generators):
        sources[f"generators[{index}]"] = (generator.get_state, generator.set_state)
    return sources
