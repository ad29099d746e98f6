"""The errors that recomputation can raise in backward. Each message names the scope, the cause and the remedy."""

from dataclasses import dataclass


class RecomputeError(RuntimeError):
    """Raised in backward if a tensor that a scope dropped cannot be recomputed with the value it had in forward."""


@dataclass(frozen=True)
class Site:
    """Identifies a scope in errors and reports: its optional name, and the file and line where the user wrote it."""

    name: str | None
    location: str

    def __str__(self) -> str:
        label = "" if self.name is None else f" {self.name!r}"
        return f"gradient_checkpoint_scope{label} at {self.location}"


def input_modified(site: Site, op: str, tensor: str) -> RecomputeError:
    return RecomputeError(
        f"{site} cannot recompute {op}: its input {tensor} was modified in-place after the scope read it. "
        "Change that tensor after backward, give the scope a clone() of it, or move the op out of the scope."
    )


def input_freed(site: Site, op: str, tensor: str) -> RecomputeError:
    return RecomputeError(
        f"{site} cannot recompute {op}: the storage of its input {tensor} was freed or resized after the scope read "
        "it. Keep that tensor until backward, or move the op out of the scope. With sharded weights, put the scope "
        "and the consumers of its results inside the module that owns the weight."
    )


def result_modified(site: Site, tensor: str, version: int, expected: int) -> RecomputeError:
    return RecomputeError(
        f"{modified_after_saving(tensor, version, expected)} It was made in {site}, and would fail without it too."
    )


def modified_after_saving(tensor: str, version: int, expected: int) -> str:
    """Return the message for a saved tensor that was changed in place.

    It begins with the words of autograd's own error, because users search the web for those.
    """
    return (
        "one of the variables needed for gradient computation has been modified by an inplace operation: "
        f"{tensor} is at version {version}; expected version {expected} instead. "
        "Use the out-of-place form of the op that changed it, or clone() it first."
    )


def result_differs(site: Site, op: str, tensor: str, *, verified: bool) -> RecomputeError:
    hint = "" if verified else " Pass verify=True to find the first op that differs."
    return RecomputeError(
        f"{site} recomputed {op}, and the result {tensor} differs from the forward pass. Either an input or the "
        "result was modified in-place unseen by torch (through .data, numpy, a pointer, a fused optimizer or a lossy "
        "saved-tensor hook), or the op is not deterministic. Make that change after backward, store the op's result "
        f"with keep=, or move the op out of the scope.{hint}"
    )


def result_differed(site: Site, op: str) -> RecomputeError:
    return RecomputeError(
        f"{site} recomputed {op} in this backward pass or a recent one, and the result differed from the forward pass. "
        "The gradients of that pass are wrong; the device reports this late, so that the host need not wait for it. "
        "An input or the result was modified in-place unseen by torch (through .data, a pointer or a fused optimizer) "
        "in a way that the scope's first runs did not show, or the op is not deterministic. Store the op's result "
        "with keep=, move the op out of the scope, or pass verify=True to guard every run."
    )


def data_replaced(site: Site, tensor: str) -> RecomputeError:
    return RecomputeError(
        f"{site} dropped {tensor}. After autograd had saved that tensor, the program assigned to its .data and freed "
        "it, so the new data, which backward would use, is gone. Assign before the tensor is used, write with "
        ".data.copy_(), or store the tensor with keep=."
    )


def failed_before(site: Site, op: str) -> RecomputeError:
    return RecomputeError(f"{site} cannot recompute {op}: an earlier attempt failed. Run the forward pass again.")
