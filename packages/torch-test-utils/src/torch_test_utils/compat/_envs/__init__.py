"""Makes virtual environments: `venv` an empty one, and `environment` one with a torch release in it."""
