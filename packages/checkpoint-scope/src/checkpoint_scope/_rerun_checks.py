"""Checking that a block gives the same results when `_rerun.py` calls it again in backward as it did in forward."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ._engine.audit import Audit, Subject
from ._errors import Site
from ._hashes import Fingerprint, fingerprint
from ._tensors import storage_of
from ._torch.autograd import NO_BACKWARD, backward_id

#: On an accelerator, attention kernels save float32 statistics with padding that they never write, so the hash of such
#: a tensor differs in each call. To avoid false errors, we do not hash a float32 tensor on an accelerator if it needs
#: no gradient and is smaller than this fraction of the block's largest saved tensor.
_STATISTICS_SHARE = 1 / 16


class SameBits:
    """Checks that an uncompiled block's recomputed tensors equal those that it saved in forward, bit for bit."""

    def __init__(self) -> None:
        #: The bytes of the largest storage that the block has saved so far.
        self.largest = 0
        #: For each tensor that was hashed: its position in the order of saving, its storage's size, and the hash.
        self._hashes: list[tuple[int, int, Fingerprint]] = []

    def note(self, position: int, tensor: Tensor, *, needs_grad: bool) -> None:
        """Hash the storage of `tensor`, which the block saved in forward. Call this just before `tensor` is freed."""
        storage = tensor.untyped_storage()
        size = storage.nbytes()
        if tensor.is_cpu or tensor.dtype != torch.float32 or needs_grad or size >= _STATISTICS_SHARE * self.largest:
            self._hashes.append((position, size, fingerprint(storage, size)))

    def agreement(self, saved: Mapping[int, Tensor]) -> list[bool | Tensor]:
        """Return, for each hash taken by `note`, whether the recomputed tensor at that position in `saved` matches.

        For a tensor on an accelerator, the answer is a tensor of booleans on that device.
        """
        pairs = ((saved[position].untyped_storage(), size, expected) for position, size, expected in self._hashes)
        return [again.nbytes() == size and fingerprint(again, size) == expected for again, size, expected in pairs]


class SimilarNorms:
    """Checks that the outputs of a compiled block have nearly the same norms in backward as they had in forward.

    We do not require equality, because compiled kernels that add with atomics differ in their last bits from run to
    run.
    """

    def __init__(self, outputs: Sequence[Tensor]) -> None:
        self._norms = _norms(outputs)

    def agreement(self, outputs: Sequence[Tensor]) -> list[bool | Tensor]:
        """Return a one-element boolean tensor for each of `outputs`: whether its norm is close to that from forward."""
        pairs = zip(self._norms, _norms(outputs), strict=False)
        return [torch.isclose(first, second, rtol=1e-5, atol=0, equal_nan=True).view(1) for first, second in pairs]


def may_agree(answers: Sequence[bool | Tensor], block: str, *, wait: bool) -> bool:
    """Return whether all `answers`, the results of the `agreement` methods above, are true.

    With `wait=False`, an answer that is on an accelerator counts as true for now, so that the host need not wait for
    it. `Audit` raises an error later if it turns out to be false.
    """
    backward = backward_id()
    for answer in answers:
        if isinstance(answer, Tensor) and not (wait or answer.is_cpu or backward == NO_BACKWARD):
            subject = Subject(Site(block, "a plan of checkpoint_scope.fit"), "the whole block", None)
            Audit.of(backward).expect_equal(answer, torch.ones_like(answer), subject)
        elif not (answer.all() if isinstance(answer, Tensor) else answer):
            return False
    return True


def is_plain(tensor: Tensor) -> bool:
    """Return whether `tensor` has one ordinary storage and a version counter, unlike a sparse tensor, for example."""
    return storage_of(tensor) is not None and not (tensor.is_nested or tensor.is_inference())


def _norms(tensors: Sequence[Tensor]) -> list[Tensor]:
    real = (each.detach() for each in tensors if is_plain(each) and each.is_floating_point() and each.itemsize > 1)
    return [torch.linalg.vector_norm(each, dtype=torch.promote_types(each.dtype, torch.float32)) for each in real]
