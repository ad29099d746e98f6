"""``torch-compat matrix``: prints the combinations of torch and Python to test, as JSON."""
