"""Code that the pytest plugin and the torch-compat command share. Nothing here imports torch or pytest."""
