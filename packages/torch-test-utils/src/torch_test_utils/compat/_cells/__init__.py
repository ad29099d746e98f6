"""``torch-compat matrix``: the cells as JSON."""
