import re
import textwrap
from typing import NamedTuple

import pytest

from torch_api_check import check
from torch_api_check._cli import main

# The upper bound keeps the expected versions true when a release joins the database.
PYPROJECT = '[project]\nname = "demo"\nversion = "1"\ndependencies = ["torch>=2.4,<=2.16"]\n'
IMPORTS = "import torch\nimport torch.nn.functional as F\nfrom torch import nn\n"
ONE = r"(no )?([a-z]+-[a-z]+|deprecated|unchecked)(?: ([\d.]+)(?: to ([\d.]+))?)?"
EXPECTATION = re.compile(rf"  # {ONE}(, {ONE})?$", re.MULTILINE)


class Run(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes files into an empty working directory."""
    monkeypatch.chdir(tmp_path)

    def write(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).encode())

    return write


@pytest.fixture
def project(write):
    """Like `write`, in a project that requires torch 2.4 to 2.16."""
    write({"pyproject.toml": PYPROJECT})
    return write


@pytest.fixture
def cli(capsys):
    def cli(*arguments):
        return Run(main(list(map(str, arguments))), *capsys.readouterr())

    return cli


@pytest.fixture
def expect(project, tmp_path):
    """Checks a package against the comments in it. Its modules start with the usual imports of torch.

    ``# missing-name 2.4 to 2.6`` expects that finding on its line, and ``# no dead-check`` forbids one. The versions
    may be left out. ``# unchecked`` expects a use to be left unchecked. Any finding without a comment fails the test,
    and so does any use that is left unchecked.
    """

    def expect(main="", *, torch=None, **modules):
        sources = {
            f"demo/{name.replace('__in__', '/')}.py": IMPORTS + textwrap.dedent(text)
            for name, text in {"__init__": "", "main": main, **modules}.items()
        }
        project({name: EXPECTATION.sub("", text) for name, text in sources.items()})
        report = check(torch=torch)
        assert report.failures == {}
        found = {(f.place.path.relative_to(tmp_path).as_posix(), f.place.line, f.rule): f for f in report.findings}
        found |= {
            (u.place.path.relative_to(tmp_path).as_posix(), u.place.line, "unchecked"): u for u in report.unchecked
        }
        problems = []
        for name, text in sources.items():
            for number, line in enumerate(text.splitlines(), 1):
                for match in re.finditer(ONE, comment[0]) if (comment := EXPECTATION.search(line)) else ():
                    forbidden, rule, first, last = match.groups()
                    finding = found.pop((name, number, rule), None)
                    if bool(finding) == bool(forbidden):
                        problems.append(f"{'found' if finding else 'missed'}: {line.strip()}")
                    elif first and (finding.versions[0], finding.versions[-1]) != (first, last or first):
                        problems.append(f"holds on {finding.versions}: {line.strip()}")
        problems += [f"unexpected {rule}: {item.place.source.strip()}" for (_, _, rule), item in found.items()]
        assert not problems, "\n".join(problems)
        return report

    return expect
