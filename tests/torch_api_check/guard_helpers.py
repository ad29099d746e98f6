"""The source of a checked project's own version helpers. Most of them ask whether torch is 2.5 or later."""

HELPERS = """
    import importlib.metadata, importlib.util, operator, re, sys
    from functools import lru_cache
    from packaging import version
    from packaging.specifiers import SpecifierSet
    from packaging.version import Version

    TORCH = Version(Version(torch.__version__).base_version)
    NEW = TORCH >= Version("2.5")
    PARTS = tuple(int(part) for part in torch.__version__.split(".")[:2])
    MAJOR, MINOR = map(int, re.match(r"(\\d+)\\.(\\d+)", torch.__version__).groups())
    SIGNS = {">=": operator.ge, "<": operator.lt}
    try:
        from torch.nn import Buffer
        IMPORTED = True
    except ImportError:
        Buffer, IMPORTED = None, False

    @lru_cache
    def is_torch_version(sign, wanted):
        if sign not in SIGNS:
            raise ValueError(sign)
        return SIGNS[sign](version.parse(importlib.metadata.version("torch")), version.parse(wanted))

    def require(wanted):
        if is_torch_version("<", wanted):
            raise RuntimeError("too old")

    def needs(wanted):
        def decorate(function):
            def wrapper(*args, **kwargs):
                require(wanted)
                return function(*args, **kwargs)
            return wrapper
        return decorate

    class Features:
        new = NEW
        @staticmethod
        def at_least(*wanted):
            return PARTS >= wanted
"""
