"""What a C++ or CUDA file takes from torch, and which releases of torch get to each place in it.

- `directives` finds the ``#include`` lines, and follows the ``#if`` blocks.
- `conditions` works out the condition of one ``#if`` on one release.
- `names` finds torch's names in the code, and `project` holds what the project's other C++ files say about them.
"""
