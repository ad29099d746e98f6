"""``torch-compat bisect``: find the release at which a test's outcome changes."""
