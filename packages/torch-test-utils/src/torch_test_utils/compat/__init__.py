"""The torch-compat command. It has no Python API."""
