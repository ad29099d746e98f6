"""Versioning, the test matrix and our own release checks. Used by noxfile.py and by builds; never shipped."""
