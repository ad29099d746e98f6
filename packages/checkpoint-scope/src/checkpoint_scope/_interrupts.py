"""Changing state that outlives a call, when Ctrl-C can raise KeyboardInterrupt between any two lines.

`try: ... finally: restore()` is not enough, because the interrupt can arrive inside `restore`. The package writes

    try:
        change()
        work()
        restore()
    except BaseException:
        restore()
        raise

with a `restore` that is safe to repeat. Steps that cannot be repeated, such as a pop, go through `all_at_once`.
"""

from collections import deque
from collections.abc import Callable
from operator import methodcaller

_call = methodcaller("__call__")


def all_at_once(*steps: Callable[[], object]) -> None:
    """Call all `steps` with no Python code between them, so that Ctrl-C can come only before all or after all.

    Each step must be a function written in C, or a `functools.partial` of one.
    """
    deque(map(_call, steps), maxlen=0)
