"""``torch-compat init github``: a workflow that runs the matrix."""
