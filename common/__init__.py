"""What a project supports: its range of torch and its registry. Both commands read those with this code.

A build copies these modules into each package that has a ``_common`` folder. So they import each other only by
relative names, and import nothing from a package. docs/internals/common.md has the design.
"""
