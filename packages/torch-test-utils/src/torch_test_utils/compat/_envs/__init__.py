"""Creates virtual environments. The module `venv` makes an empty one, and `environment` installs torch into it."""
