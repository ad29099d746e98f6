"""Reads a project's ``[tool.torch-compat]`` settings, and works out which torch and Python versions to test."""
