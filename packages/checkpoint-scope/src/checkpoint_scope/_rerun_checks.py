"""Checking that the second call of a block, which `_rerun.py` makes in backward, computed what the first call did."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ._engine.audit import Audit, Subject
from ._errors import Site
from ._hashes import Fingerprint, fingerprint
from ._tensors import storage_of
from ._torch.autograd import NO_BACKWARD, backward_id

#: On an accelerator, attention kernels save float32 statistics with padding that they never write, so the hashes of
#: those differ in each call. Therefore a float32 tensor there is not hashed if it needs no gradient and has less than
#: this share of the bytes of the block's largest saved tensor.
_STATISTICS_SHARE = 1 / 16


class SameBits:
    """The check for uncompiled code: the freed saved tensors must be the same in the second call, bit for bit."""

    def __init__(self) -> None:
        #: The bytes of the largest storage that the block has saved so far.
        self.largest = 0
        #: For each hashed tensor: its position among the saved tensors, the bytes of its storage, and their hash.
        self._hashes: list[tuple[int, int, Fingerprint]] = []

    def note(self, position: int, tensor: Tensor, *, needs_grad: bool) -> None:
        """Hash the storage of a saved tensor of the first call, just before that tensor is freed."""
        storage = tensor.untyped_storage()
        size = storage.nbytes()
        if tensor.is_cpu or tensor.dtype != torch.float32 or needs_grad or size >= _STATISTICS_SHARE * self.largest:
            self._hashes.append((position, size, fingerprint(storage, size)))

    def agreement(self, saved: Mapping[int, Tensor]) -> list[bool | Tensor]:
        """Compare the second call's saved tensors, given by position, with those of the first call.

        An answer that is still on an accelerator is a tensor of booleans.
        """
        pairs = ((saved[position].untyped_storage(), size, expected) for position, size, expected in self._hashes)
        return [again.nbytes() == size and fingerprint(again, size) == expected for again, size, expected in pairs]


class SimilarNorms:
    """The check for compiled code: the norms of the outputs must be close.

    They need not be equal, because compiled kernels that add with atomics differ in their last bits from run to run.
    """

    def __init__(self, outputs: Sequence[Tensor]) -> None:
        self._norms = _norms(outputs)

    def agreement(self, outputs: Sequence[Tensor]) -> list[bool | Tensor]:
        """Compare a second call with the first. Each answer is a tensor of one boolean."""
        pairs = zip(self._norms, _norms(outputs), strict=False)
        return [torch.isclose(first, second, rtol=1e-5, atol=0, equal_nan=True).view(1) for first, second in pairs]


def may_agree(answers: Sequence[bool | Tensor], block: str, *, wait: bool) -> bool:
    """Return whether all `answers` are true.

    Without `wait`, answers on an accelerator count as true, so that the host need not wait for them. `Audit` then
    raises an error later if one of them is false.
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
    return storage_of(tensor) is not None and not (tensor.is_nested or tensor.is_inference())


def _norms(tensors: Sequence[Tensor]) -> list[Tensor]:
    real = (each.detach() for each in tensors if is_plain(each) and each.is_floating_point() and each.itemsize > 1)
    return [torch.linalg.vector_norm(each, dtype=torch.promote_types(each.dtype, torch.float32)) for each in real]
