"""``torch-compat run``: the project's tests on each cell of its matrix."""
