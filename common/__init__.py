"""Code that `torch-api` and `torch-compat` share. It reads the torch versions that a project supports, and the
project's registry (the TOML file that lists known upstream bugs).

A build copies these modules into each package that has a ``_common`` folder. They must therefore import each other with
relative imports, and must not import from any of the packages. See docs/internals/common.md.
"""
