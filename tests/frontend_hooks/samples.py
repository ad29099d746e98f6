"""Hooks and classes that the tests share. They are importable, so they can be pickled."""


def plus1(obj, args, kwargs, result):
    return result + 1


def times2(obj, args, kwargs, result):
    return result * 2


def plus_k(obj, args, kwargs, result):
    return result + obj.k


def next_argument(obj, args, kwargs):
    return (args[0] + 1, *args[1:]), kwargs


def logger(log, label):
    """Return a pre or post hook that appends `label` to `log` and changes nothing."""
    return lambda *_: log.append(label)


def new_class():
    """Return a new class, for a test that patches the class or checks that it was left unchanged."""

    class Scale:
        def __init__(self, k=10):
            self.k = k

        def run(self, x, *, bias=0):
            """Scale x."""
            return self.k * x + bias

        def __call__(self, x):
            return self.k * x

    return Scale


Scale = new_class()
Scale.__qualname__ = "Scale"
