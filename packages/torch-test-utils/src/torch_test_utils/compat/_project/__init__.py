"""Reads the user's project: what it declares, its ``[tool.torch-compat]`` table, and the matrix that follows."""
