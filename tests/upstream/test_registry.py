"""The registry covers every workaround in the packages, and the reproducers cover the registry."""

import re
import sys
from pathlib import Path

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

ROOT = Path(__file__).parents[2]
REGISTRY = tomllib.loads((ROOT / "upstream-issues.toml").read_text(encoding="utf-8"))
ENTRIES = {issue: entry for issue, entry in REGISTRY.items() if issue != "format"}
MENTION = re.compile(r"\bpytorch(?:#|/pytorch/(?:issues|pull)/)(\d+)")


def numbers_in(text):
    return set(MENTION.findall(text))


def unregistered(sources):
    known = numbers_in(" ".join(f"{issue} {e.get('fixed_by')} {e.get('related')}" for issue, e in ENTRIES.items()))
    return [
        f"{path.name}: pytorch/pytorch#{number}"
        for path in sources
        for number in sorted(numbers_in(path.read_text(encoding="utf-8")) - known)
    ]


def test_every_issue_that_the_packages_name_is_in_the_registry():
    sources = sorted(ROOT.glob("packages/*/src/**/*.py"))
    assert sources
    assert unregistered(sources) == []


def test_an_unknown_issue_is_found_however_it_is_written(tmp_path):
    source = tmp_path / "workaround.py"
    source.write_text("# pytorch/pytorch#1, pytorch#2, github.com/pytorch/pytorch/pull/3, pytorch/pytorch#131700")
    assert unregistered([source]) == [f"workaround.py: pytorch/pytorch#{number}" for number in "123"]


def test_every_entry_has_a_reproducer():
    reproducers = "".join(path.read_text(encoding="utf-8") for path in Path(__file__).parent.glob("test_*.py"))
    assert [issue for issue in ENTRIES if f'upstream("{issue}"' not in reproducers] == []
