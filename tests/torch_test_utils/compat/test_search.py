"""The search finds every boundary, in about log2(n) steps."""

import itertools
import math

import pytest

from torch_test_utils import torch_matches
from torch_test_utils._common.versions import dotted
from torch_test_utils.compat._bisect.bisection import failing_range
from torch_test_utils.compat._bisect.search import Search

PATCHES = {(1, 13): 2} | {(2, minor): [2, 3, 3, 2, 2, 2, 1, 5][minor % 8] for minor in range(17)}
RELEASES = [(*minor, patch) for minor, count in PATCHES.items() for patch in range(count)]


def install(wanted):
    return max(release for release in RELEASES if release[: len(wanted)] == wanted)


def search_for(boundary, first, last, unusable=()):
    search, steps = Search(install(first), install(last), old_ends_minor=len(first) == 2), 0
    while (wanted := search.next()) is not None:
        steps += 1
        if wanted[:2] in unusable:
            search.unusable.add(wanted)
        else:
            search.record(wanted, install(wanted), like_old=install(wanted) < boundary)
    return search, steps


@pytest.mark.parametrize(
    ("first", "last"), [((2, 3), (2, 16)), ((1, 13, 0), (2, 2, 1)), ((2, 7, 0), (2, 7)), ((2, 7, 1), (2, 9, 0))]
)
def test_every_boundary_is_found_and_gated_exactly(first, last):
    releases = [release for release in RELEASES if install(first) <= release <= install(last)]
    for before, boundary in itertools.pairwise(releases):
        search, steps = search_for(boundary, first, last)
        assert (search.old, search.new, search.between()) == (before, boundary, [])
        assert steps <= math.ceil(math.log2(len(releases))) + 2
        for fixed in (True, False):
            gated = [release for release in releases if torch_matches(failing_range(search, fixed), dotted(release))]
            assert gated == [release for release in releases if (release < boundary) == fixed]


def test_an_unusable_minor_matters_only_next_to_the_boundary():
    search, _ = search_for((2, 5, 0), (2, 3), (2, 16), unusable=[(2, 10), (2, 7)])
    assert (search.old, search.new, search.between()) == ((2, 4, 1), (2, 5, 0), [])
    search, _ = search_for((2, 11, 0), (2, 3), (2, 16), unusable=[(2, 10)])
    assert (search.old, search.new, search.between()) == ((2, 9, 2), (2, 11, 0), [(2, 10)])
