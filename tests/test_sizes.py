"""A size means the same to `fit` as to the memory checks. Each package installs alone, so each has its own parser."""

import itertools
import math
from fractions import Fraction

from checkpoint_scope._planner.budget import bytes_in
from torch_test_utils.memory._sizes import parse_size


def outcome(parse, *arguments):
    try:
        return parse(*arguments)
    except (TypeError, ValueError):
        return "refused"


def test_both_parsers_accept_the_same_sizes_and_give_the_same_bytes():
    numbers = ["", "0", "12", "1_000", "1__0_", "_1", "1.", "1.0", "1.5", ".5", ".", "-1", "+1", "1e3", "1,5", "1 0"]
    units = ["", "B", "b", "kB", "KB", "kib", "MiB", "GB", "TiB", "PB", "k", "Mi", "iB", "M B", "%", "bytes"]
    texts = ["".join(parts) for parts in itertools.product(["", " "], numbers, ["", " "], units, ["", "\n"])]
    others = [0, 0.0, 0.5, 1, 1.5, -1, 2**60 + 1, Fraction(7, 2), math.inf, math.nan, True, None, b"1", [1]]
    by_fit = {repr(size): outcome(bytes_in, size) for size in texts + others}
    assert {repr(size): outcome(parse_size, size, "peak") for size in texts + others} == by_fit
    assert (by_fit["'1_000'"], by_fit["'1.5B'"], by_fit["'1.5'"]) == (1000, 1, "refused")
