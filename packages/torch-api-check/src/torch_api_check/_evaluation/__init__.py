"""The value of an expression on one version of torch, worked out without running the project's code.

Only operations on strings, numbers, containers and version objects are carried out. Anything else gives an unknown.

- `values` defines what is computed with, and `operations` and `library` what can be done with that.
- `evaluation` holds the state of one evaluation. Each question gets a new one, and its answer is a `Result`.
- `expressions`, `statements`, `variables` and `definitions` are plain functions that take an evaluation. They call each
  other just as Python's constructs nest: an expression reads a variable, which a statement sets from an expression.
"""
