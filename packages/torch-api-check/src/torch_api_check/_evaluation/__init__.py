"""Computes the value of an expression on one torch version, without running the project's code.

Only operations on strings, numbers, containers and version objects are carried out. Any other gives an `Unknown`.

- `values` defines the types of values. `operations` and `library` implement operators and functions on them.
- `evaluation` holds the state of one evaluation. Each computation gets a new `Evaluation`, and gives a `Result`.
- `expressions`, `statements`, `variables` and `definitions` hold functions that take an `Evaluation`.

Those four modules call each other because Python's constructs nest: an expression reads a variable, which a statement
sets from another expression.
"""
