"""``torch-compat run``: runs the project's tests on each combination of a torch release and a Python version."""
