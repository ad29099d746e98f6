"""Versioning, the test matrix and releasing. Used by noxfile.py and by builds; never shipped."""
