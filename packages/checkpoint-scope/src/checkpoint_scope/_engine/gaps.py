"""Tracking which parts of memory from `torch.empty` have been written, when several ops each fill a part.

Recomputation cannot reproduce bytes that no recorded op wrote, and a custom kernel may have filled those bytes through
a raw pointer. So such a storage counts as recomputable only once the recorded writes have covered every element.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._graph.recipes import Value
from .._ops import Op
from .._torch.dispatch import no_torch_function, unobserved

#: The shape, strides and storage offset of a view whose elements an op has all written.
_Part = tuple[tuple[int, ...], tuple[int, ...], Any]

_aten = torch.ops.aten
#: In-place ops that write the elements chosen by an index or a mask, without reading the target. Each op maps to a
#: function that sets the same elements to True in `marks`, a boolean tensor with the target's shape.
_INDEXED: dict[str, Callable[..., object]] = {
    "aten.index_copy_.default": lambda marks, dim, index, source: marks.index_fill_(dim, index, True),
    "aten.scatter_.src": lambda marks, dim, index, source: marks.scatter_(dim, index, True),
    "aten.masked_fill_.Scalar": lambda marks, mask, value: marks.masked_fill_(mask, True),
    "aten.masked_scatter_.default": lambda marks, mask, source: marks.masked_fill_(mask, True),
    "aten.index_put_.default": lambda marks, indices, *_: _aten.index_put_(marks, indices, marks.new_ones(())),
}


def fills_a_part(op: Op, args: Sequence[Any], target: Tensor) -> bool:
    """Return whether `Gaps` can work out which elements of `target` this in-place op writes.

    Writes by index qualify only on the CPU, since reading the indices from an accelerator would make the host wait.
    """
    accumulates = op.name == "index_put_" and len(args) > 3 and args[3]
    return op.overwrites or (op.label in _INDEXED and target.is_cpu and not accumulates)


class Gaps:
    """Tracks which elements of one uninitialised storage have been written so far."""

    def __init__(self, value: Value, itemsize: int) -> None:
        #: Describes how to repeat the writes so far. Only the next write may use it, as the storage is incomplete.
        self.value = value
        self.itemsize, self._count = itemsize, value.nbytes // itemsize
        self._parts: list[_Part] = []
        self._written = 0
        #: For each element of the storage, whether a write by index has set it. None until the first such write.
        self._marks: Tensor | None = None

    def closed_by(self, value: Value, args: Sequence[Any], target: Tensor) -> bool:
        """Note a write to `target` that produced `value`, and return whether the whole storage is now written."""
        self.value, op = value, value.op
        part = tuple(target.shape), target.stride(), target.storage_offset()
        with unobserved(), no_torch_function():
            if op.overwrites:
                self._parts += [part] if target.numel() else []
            else:
                if self._marks is None:
                    self._marks = torch.zeros(self._count, dtype=torch.bool, device="cpu")
                _INDEXED[op.label](self._marks.as_strided(*part), *args[1:])
            # `_written` counts overlapping writes twice, so it is an upper bound. While it is below the storage's size,
            # the slower exact test is unnecessary.
            self._written += target.numel()
            if self._written < self._count:
                return False
            if self._marks is None:
                return _cover(tuple(self._parts), self._count)
            return _all_marked(self._marks, self._parts)


@functools.lru_cache(maxsize=64)
def _cover(parts: tuple[_Part, ...], count: int) -> bool:
    """Return whether the views in `parts` together cover all `count` elements of a storage.

    If all views consist of whole rows of the same length, the test uses one boolean per row instead of one per element.
    """
    lengths = [shape[-1] if strides[-1:] == (1,) else 1 for shape, strides, _ in parts]
    row = math.gcd(count, *lengths, *[n for _, strides, offset in parts for n in (*strides[:-1], offset)])
    if row > 1:
        parts = tuple(
            ((*shape[:-1], shape[-1] // row), (*[n // row for n in strides[:-1]], 1), offset // row)
            for shape, strides, offset in parts
        )
    return _all_marked(torch.zeros(count // row, dtype=torch.bool, device="cpu"), parts)


def _all_marked(marks: Tensor, parts: Sequence[_Part]) -> bool:
    for part in parts:
        marks.as_strided(*part).fill_(True)
    return bool(marks.all())
