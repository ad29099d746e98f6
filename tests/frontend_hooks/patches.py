"""The ways in which other libraries patch a method.

Each function patches `obj.attr` so that a call appends "patch" to `log`, and returns a function that undoes the patch.
"""

import functools
from unittest import mock

from frontend_hooks import setup_post_hook_on_method
from tests.frontend_hooks.samples import logger


def _wrap(function, log):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        log.append("patch")
        return function(*args, **kwargs)

    return wrapper


def assigned_back(obj, attr, log):
    """Patch the instance, and undo the patch by assigning the old method back, as accelerate does."""
    old = getattr(obj, attr)
    setattr(obj, attr, _wrap(old, log))
    return lambda: setattr(obj, attr, old)


def deleted(obj, attr, log):
    setattr(obj, attr, _wrap(getattr(obj, attr), log))
    return lambda: delattr(obj, attr)


class _Proxy:
    def __init__(self, function, log):
        self.function, self.call = function, _wrap(function, log)

    __class__ = property(lambda self: self.function.__class__)

    def __getattr__(self, name):
        return getattr(self.function, name)

    def __call__(self, *args, **kwargs):
        return self.call(*args, **kwargs)


def proxied(obj, attr, log):
    """Patch the instance with a proxy object that imitates the wrapped method, as wrapt does."""
    setattr(obj, attr, _Proxy(getattr(obj, attr), log))
    return lambda: delattr(obj, attr)


def through_vars(obj, attr, log):
    vars(obj)[attr] = _wrap(getattr(obj, attr), log)
    return lambda: vars(obj).pop(attr)


def mocked(obj, attr, log):
    patch = mock.patch.object(obj, attr, _wrap(getattr(obj, attr), log))
    patch.start()
    return patch.stop


def on_the_class(obj, attr, log):
    cls = type(obj)
    old = getattr(cls, attr)
    setattr(cls, attr, _wrap(old, log))
    return lambda: setattr(cls, attr, old)


def subclassed(obj, attr, log):
    cls = type(obj)
    obj.__class__ = type("Patched", (cls,), {attr: _wrap(getattr(cls, attr), log)})
    return lambda: setattr(obj, "__class__", cls)


def subclassed_and_stepped_back(obj, attr, log):
    """Patch through a subclass, and undo it by switching to the base class, as torch.nn.utils.parametrize does."""
    subclassed(obj, attr, log)
    return lambda: setattr(obj, "__class__", obj.__class__.__bases__[0])


PATCHES = [assigned_back, deleted, proxied, through_vars, mocked, on_the_class, subclassed, subclassed_and_stepped_back]
ORDERS = [
    "+hook +patch -patch -hook",
    "+hook +patch -hook -patch",
    "+patch +hook -patch -hook",
    "+patch +hook -hook -patch",
    "+hook +patch +other -patch -hook -other",
    "+hook +patch -hook +other -other -patch",
]


def play(order, obj, attr, patch, call):
    """Add (+) and remove (-) hooks and `patch` as `order` says. Check that `call()` runs each active one once."""
    log, undo, expected = [], {}, call()
    for step in order.split():
        name = step[1:]
        if step[0] == "-":
            undo.pop(name)()
        elif name == "patch":
            undo[name] = patch(obj, attr, log)
        else:
            undo[name] = setup_post_hook_on_method(obj, attr, logger(log, name)).remove
        log.clear()
        assert call() == expected
        assert sorted(log) == sorted(undo), f"after {step}"
