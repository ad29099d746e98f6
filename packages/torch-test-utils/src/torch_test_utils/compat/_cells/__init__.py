"""``torch-compat matrix``: print the cells, each one torch release on one Python, as JSON."""
