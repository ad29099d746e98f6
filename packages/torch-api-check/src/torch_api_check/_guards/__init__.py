"""Which torch versions reach a place in the source.

A *guard* is code that keeps some versions away from a place: a condition, an early return, a ``try``, a skip marker.
Every version reaches a place until a guard is *proved* to keep it away. A guard that depends on torch but cannot be
worked out proves nothing. It leaves a *doubt*, and a use that the doubt could plausibly be for is listed as unchecked.

- `conditions` evaluates a guard for every version, and `doubts` says what an unanswered one may excuse.
- `exits` finds where statements leave their block, and `options` relates that to later conditions.
- `reach` applies the guards between the top of a file and a place. `callers` adds those of callers and importers.
- `own_calls` finds the public code that the project itself runs only behind guards.
- `declared` and `gated` read two guards that are data: a class's stated requirement, and the registry of gates.

All of it works on demand, so code whose uses of torch work on every release costs nothing.
"""
