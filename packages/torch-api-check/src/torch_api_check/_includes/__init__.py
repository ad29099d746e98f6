"""The ``#include`` lines of a C++ or CUDA file, and which releases of torch get to each.

- `directives` finds the lines, and follows the ``#if`` blocks around them.
- `conditions` works out the condition of one ``#if`` on one release.
"""
