"""`Rule`, which says which ops of one submodule are recomputed in backward.

Users' pickles refer to `Rule` by this module's path, so the class must stay importable from here.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Protocol


class _Named(Protocol):
    name: str


def counting(decide: Callable[[str, int], bool]) -> Callable[[_Named], bool]:
    """Return a function that takes each op of one submodule call in turn, and returns `decide(op.name, occurrence)`.

    `occurrence` is the number of earlier ops with the same name.
    """
    seen: dict[str, int] = {}

    def recomputes_next(op: _Named) -> bool:
        occurrence = seen[op.name] = seen.get(op.name, -1) + 1
        return decide(op.name, occurrence)

    return recomputes_next


@dataclass(frozen=True)
class Rule:
    """Says which ops of a submodule are recomputed.

    `digits` maps an op's name to one digit for each time that it runs.

    1 means recompute, and 0 means store the result. So `{"mm": "110", "silu": "1"}` recomputes the first two matmuls
    and the activation. Each name is counted separately, so the rule still finds the right ops when another batch adds a
    copy or a cast somewhere.

    If a batch runs an op more often than there are digits, as when it reaches more experts, the extra runs follow the
    majority of the digits. An op that the rule does not name, such as one that builds the mask of a padded batch, is
    recomputed, since storing its result could exceed the budget. The exception is the empty rule, which recomputes
    nothing.
    """

    digits: Mapping[str, str]

    @classmethod
    def of(cls, decisions: Iterable[tuple[str, int, bool]]) -> "Rule":
        """Build a rule from triples: an op's name, how many ops of that name ran before, and whether to recompute."""
        found: dict[str, list[str]] = {}
        for name, occurrence, recomputed in decisions:
            digits = found.setdefault(name, [])
            digits += "0" * (occurrence + 1 - len(digits))
            digits[occurrence] = str(int(recomputed))
        recomputes_any = any("1" in digits for digits in found.values())
        return cls({name: "".join(digits) for name, digits in sorted(found.items()) if recomputes_any})

    def changed(self, decisions: Mapping[tuple[str, int], bool]) -> "Rule":
        """Return a copy of this rule with `decisions` overriding it.

        `decisions` maps an op, given by its name and the number of earlier ops with that name, to whether it is
        recomputed.
        """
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
        """Start one call of the submodule.

        Return a function that the scope calls with each op, to ask whether to recompute it.
        """
        return counting(self.recomputes)


#: The ops inside a compiled submodule cannot be seen, so the whole submodule counts as one op with this name.
COMPILED = "compiled block"
#: The rule that recomputes a submodule entirely, compiled or not. It works without compilation too, because a rule
#: recomputes every op that it does not name.
WHOLE = Rule({COMPILED: "1"})
#: An uncompiled submodule that backward calls a second time counts as one op with this name. A plan does that with a
#: submodule in which a checkpoint scope would have to store much, such as the results of custom kernels.
SECOND_CALL = "second call"


def called_again(rules: Mapping[str, Rule]) -> set[str]:
    """Return the names of the uncompiled submodules that backward calls a second time under `rules`."""
    return {name for name, rule in rules.items() if SECOND_CALL in rule.digits}
