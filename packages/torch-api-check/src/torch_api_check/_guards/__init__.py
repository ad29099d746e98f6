"""Finds which torch versions can reach a place in the source.

A *guard* is code that keeps some versions from reaching a place: a condition, an early return, a ``try`` or a skip
marker. Every version is assumed to reach a place unless a guard is proved to stop it. A guard that depends on torch but
cannot be evaluated is recorded as a `Doubt`. A use of torch that such a guard may protect is listed as unchecked
instead of being reported.

- `conditions` evaluates a guard for every version. `doubts` decides which uses an unevaluated guard may protect.
- `exits` finds the statements that leave a block early. `options` relates their conditions to later conditions.
- `reach` collects the guards between the top of a file and a place, into the record that `route` defines.
- `callers` adds the guards of callers and importers.
- `markers` finds the markers and fixtures of a test. `availability` finds the classes that decline some versions.
- `own_calls` finds the public code that the project itself calls only behind guards.
- `declared` reads a minimum torch version from a class attribute. `gated` reads torch-test-utils' registry of gates.
- `builds` finds the version checks that may choose which C++ files are compiled.

Guards are evaluated only on demand, so this package does no work for code that works on every release.
"""
