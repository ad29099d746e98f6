"""``torch-compat run``: run the project's tests on each cell, which is one torch release on one Python."""
