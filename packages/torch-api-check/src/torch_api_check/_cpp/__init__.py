"""Finds the torch headers and names that a C++ or CUDA file uses, and the torch releases that compile each use.

- `directives` finds the ``#include`` lines, and follows the ``#if`` blocks.
- `conditions` evaluates the condition of one ``#if`` for one torch release.
- `names` finds torch's names in the code.
- `project` tells whether the project's other C++ files declare those names themselves.
"""
