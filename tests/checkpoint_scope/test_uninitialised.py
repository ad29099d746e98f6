"""Memory from `torch.empty` is recomputed if recorded ops have set every element, and stored otherwise."""

import pytest
import torch

from tests.checkpoint_scope.oracle import check, finish, leaves
from tests.checkpoint_scope.writes import fill_by_pointer

ORDER = torch.tensor([4, 0, 5, 2, 1, 3])


def assign(*indices):
    def fill(x, a):
        for index in indices:
            x[index] = a[index].sin()

    return fill


def by_out(x, a):
    for part, source in zip(x.chunk(2), a.detach().chunk(2), strict=True):
        torch.mm(source, a.detach(), out=part)


def other_dtype(x, a):
    x[:3] = a[:3]
    x.view(torch.int16)[3:, :6].fill_(1)


COMPLETE = {
    "rows": assign(*range(6)),
    "columns": assign((..., slice(2)), (..., slice(2, None))),
    "interleaved": assign((..., slice(0, None, 2)), (..., slice(1, None, 2))),
    "overlapping": assign(slice(4), slice(0), slice(2, None)),
    "a part, then all": assign(0, ...),
    "indices": assign(ORDER[:2], ORDER[2:]),
    "indices and a slice": assign(ORDER[ORDER < 3], slice(3, None)),
    "masks": assign(ORDER > 2, ORDER <= 2),
    "index_copy_": lambda x, a: x.index_copy_(0, ORDER, a.sin()),
    "scatter_": lambda x, a: x.scatter_(1, ORDER.expand(6, 6), a.sin()),
    "out=": by_out,
}
INCOMPLETE = {
    "a row is missing": assign(*range(5)),
    "enough elements, some twice": assign(slice(4), slice(1, 5)),
    "one element is missing": assign(slice(5), (5, slice(5)), 0),
    "an index twice": assign(ORDER.clamp(max=4)),
    "accumulating": lambda x, a: x.index_put_((ORDER,), a, accumulate=True),
    "read before it is complete": lambda x, a: (x[:3].copy_(x[3:]), x[3:].copy_(a[3:])),
    "half the bytes": other_dtype,
}


def program_for(fill, verdict):
    def program(scope, probe):
        a, c = leaves(2)
        with scope():
            x = probe.watch(torch.empty(6, 6))
            fill_by_pointer(x, 7)  # as a hand-written kernel would
            fill(x, a)
        y = x * c
        del x
        getattr(probe, verdict)()
        return finish(y, a, c)

    return program


@pytest.mark.parametrize("fill", COMPLETE.values(), ids=COMPLETE)
@pytest.mark.parametrize("verify", [False, True])
def test_filled_by_parts_is_dropped(fill, verify):
    check(program_for(fill, "expect_dropped"), verify=verify)


@pytest.mark.parametrize("fill", INCOMPLETE.values(), ids=INCOMPLETE)
def test_with_a_gap_is_stored(fill):
    check(program_for(fill, "expect_stored"))
