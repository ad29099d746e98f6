"""A file's verdicts do not depend on which files were checked before it, or on what the caches hold."""

import pytest

from torch_api_check import check
from torch_api_check._source import project as project_module

IS_NEW = "import torch\ndef new(): return torch.__version__ >= '2.5'\n"
GUARDED = "import torch\nfrom .compat import *\nif {}:\n    torch.nn.Buffer"

# In each package, a.py evaluates a part of the guard in b.py from a place where that part cannot be worked out.
PACKAGES = {
    "a chain of calls that is too long": {
        "compat": IS_NEW + "def f0(): return new()\n" + "".join(f"def f{n + 1}(): return f{n}()\n" for n in range(11)),
        "a": GUARDED.format("f11()"),
        "b": GUARDED.format("f0()"),
    },
    "functions that call each other": {
        "compat": IS_NEW + "def first():\n    other = second()\n    return new()\ndef second(): return first()",
        "a": GUARDED.format("first()"),
        "b": GUARDED.format("second()"),
    },
    "imports that are tried inside a call": {
        "layers": "from .inner import *",
        "inner": "from torch.nn import Buffer  # torch-api: ignore",
        "compat": "try:\n    from . import layers\n    NEW = True\nexcept ImportError:\n    NEW = False\n"
        "def f0(): return NEW\ndef f1(): return f0()",
        "a": GUARDED.format("f1()"),
        "b": GUARDED.format("NEW"),
    },
    "modules that import everything from each other": {
        "versions": IS_NEW,
        "everything": "from .versions import *\nfrom .compat import *",
        "compat": "from .everything import *",
        "a": GUARDED.format("new()").replace("compat", "everything"),
        "b": GUARDED.format("new()"),
    },
}


@pytest.mark.parametrize("modules", PACKAGES.values(), ids=PACKAGES)
def test_a_guard_that_another_file_met_first(project, monkeypatch, modules):
    project({f"demo/{name}.py": text for name, text in {"__init__": "", **modules}.items()})

    def verdicts(*paths):
        report = check(paths)
        assert report.failures == {}
        return [each for each in (*report.findings, *report.unchecked) if each.place.path.name == "b.py"]

    assert verdicts("demo/b.py") == []
    assert verdicts("demo") == []
    monkeypatch.setattr(project_module, "_MAX_KEPT_SOURCE", 0)
    assert verdicts("demo") == []


def test_closures_of_one_function_do_not_share_a_result(expect):
    """With this many closures, a new one is likely to get the memory address of one that has been freed."""
    helpers = "def ask(test): return test()\ndef at_least(wanted, _): return ask(lambda: torch.__version__ >= wanted)\n"
    uses = (
        "at_least('2.6', {0}) and torch.accelerator\nat_least('2.5', {0}) and torch.accelerator  # missing-name 2.5\n"
    )
    expect(helpers + "".join(map(uses.format, range(30))))
