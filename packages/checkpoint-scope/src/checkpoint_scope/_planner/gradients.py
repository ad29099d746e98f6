"""Temporary `.grad` tensors for the runs of the step that `fit` makes, so that the user's gradients stay unchanged."""

import weakref
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from .._tensors import covers, storage_of
from .._torch.tensors import root_of
from .state import State


class Gradients:
    """Sets the user's gradients aside while `fit` runs the training step. `restore` puts them back."""

    def __init__(self, state: State) -> None:
        self._state = state
        #: Maps the id of a leaf tensor to the leaf and its original gradient.
        self._aside: dict[int, tuple[weakref.ref[Tensor], Tensor | None]] = {}

    def put_aside(self, leaf: Tensor) -> None:
        """Save the gradient of `leaf` for `restore`, and keep backward from changing it. A second call does nothing."""
        known = self._aside.get(id(leaf))
        if known is None or known[0]() is not leaf:
            self._aside[id(leaf)] = weakref.ref(leaf), leaf.grad
            if _may_be_in_bucket(leaf.grad):
                self._state.protect([leaf.grad])  # type: ignore[list-item]
            else:
                leaf.grad = None

    def free(self, parameters: Iterable[Tensor]) -> None:
        """Save the gradients of `parameters` for `restore`, and set `.grad` to None as `zero_grad` does."""
        for parameter in parameters:
            self.put_aside(parameter)
            parameter.grad = None

    def lend(self, model: nn.Module) -> int:
        """Give each parameter a temporary `.grad`, so that backward adds to it instead of allocating a new one.

        The values of these gradients are never read. So, to save memory, all dense parameters of one dtype and device
        share a single buffer.

        Returns:
            The bytes saved by that sharing, compared with a separate gradient for each parameter.
        """
        sparse = {id(p) for m in model.modules() if getattr(m, "sparse", None) is True for p in m.parameters()}
        sharing: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
        for parameter in model.parameters():
            self.put_aside(parameter)
            is_dense = storage_of(parameter) is not None and id(parameter) not in sparse
            if parameter.requires_grad and parameter.grad is None and is_dense:
                dtype = getattr(parameter, "grad_dtype", None) or parameter.dtype
                sharing.setdefault((parameter.device, dtype), []).append(parameter)
        saving = 0
        for (device, dtype), group in sharing.items():
            scratch = torch.zeros(max(parameter.numel() for parameter in group), dtype=dtype, device=device)
            for member in group:
                part = scratch[: member.numel()].view(member.shape)
                has_no_gaps = covers(member, member.untyped_storage())
                member.grad = (part.as_strided(member.shape, member.stride()) if has_no_gaps else part).detach()
            saving += sum(parameter.numel() for parameter in group) * dtype.itemsize - scratch.nbytes
        return saving

    def restore(self) -> None:
        """Give each leaf its original gradient back. Can be called again if it was interrupted."""
        for reference, gradient in self._aside.values():
            if (leaf := reference()) is not None:
                leaf.grad = gradient


def _may_be_in_bucket(gradient: Tensor | None) -> bool:
    """Return whether `gradient` is a view, and so may lie in one of DDP's buckets.

    Such a gradient has to be copied to be preserved. DDP overwrites the bucket in each backward pass, even if `.grad`
    refers to another tensor by then.
    """
    return type(gradient) is Tensor and root_of(gradient) is not gradient
