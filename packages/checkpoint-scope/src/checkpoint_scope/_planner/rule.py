"""Which ops of a block are recomputed. Users' pickles name `Rule` in this module."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Protocol


class _Named(Protocol):
    name: str


def counting(decide: Callable[[str, int], bool]) -> Callable[[_Named], bool]:
    """A function for one call of a block. It gives `decide` each op's name, and how many of that name came before."""
    seen: dict[str, int] = {}

    def recomputes_next(op: _Named) -> bool:
        occurrence = seen[op.name] = seen.get(op.name, -1) + 1
        return decide(op.name, occurrence)

    return recomputes_next


@dataclass(frozen=True)
class Rule:
    """For each op name, a digit for each of its occurrences in a call of the block: 1 to recompute, 0 to keep.

    `{"mm": "110", "silu": "1"}` recomputes the first two matmuls and the activation. Counting each name apart keeps
    the rule on the right ops when another batch adds a copy or a cast somewhere. If a batch runs an op more often
    than the rule foresees, as when it reaches more experts, the extra occurrences follow the majority. An op that
    the rule does not name, such as the mask of a padded batch, is recomputed, since storing it could break the budget.
    The empty rule recomputes nothing.
    """

    digits: Mapping[str, str]

    @classmethod
    def of(cls, decisions: Iterable[tuple[str, int, bool]]) -> "Rule":
        """Build a rule from triples: an op's name, its occurrence, and whether it is recomputed."""
        found: dict[str, list[str]] = {}
        for name, occurrence, recomputed in decisions:
            digits = found.setdefault(name, [])
            digits += "0" * (occurrence + 1 - len(digits))
            digits[occurrence] = str(int(recomputed))
        recomputes_any = any("1" in digits for digits in found.values())
        return cls({name: "".join(digits) for name, digits in sorted(found.items()) if recomputes_any})

    def changed(self, decisions: Mapping[tuple[str, int], bool]) -> "Rule":
        """This rule with other decisions for some ops, which are given by their name and occurrence."""
        if not decisions or not self.digits:
            return self
        lengths = {name: len(digits) for name, digits in self.digits.items()}
        for name, occurrence in decisions:
            lengths[name] = max(lengths.get(name, 0), occurrence + 1)

        def digit(name: str, occurrence: int) -> str:
            return str(int(decisions.get((name, occurrence), self.recomputes(name, occurrence))))

        return Rule({name: "".join(digit(name, at) for at in range(length)) for name, length in lengths.items()})

    def keeping(self, ops: Iterable[tuple[str, int]]) -> "Rule":
        return self.changed(dict.fromkeys(ops, False))

    def recomputes(self, name: str, occurrence: int) -> bool:
        digits = self.digits.get(name)
        if digits is None:
            return bool(self.digits)
        return digits[occurrence] == "1" if occurrence < len(digits) else 2 * digits.count("1") >= len(digits)

    def __call__(self) -> Callable[[_Named], bool]:
        """A function for one call of the block, which the engine asks about each op in turn."""
        return counting(self.recomputes)


#: The name of the one op that a compiled block counts as.
COMPILED = "compiled block"
#: Recomputes a compiled block and, since it names no other op, all of a block that is not compiled.
WHOLE = Rule({COMPILED: "1"})
