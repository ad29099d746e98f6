"""A setup.py is read exactly or refused, and is never run."""

import textwrap

import pytest

from common.errors import ProjectError

FILES = {"requirements.txt": "# models\n-r deps/core.txt\n\nnumpy\n", "deps/core.txt": "torch>=2.4  # why\n"}
HEAD = "import os, re, sys, setuptools\nfrom pathlib import Path\nfrom setuptools import setup\n"


def project(script):
    return FILES | {"setup.py": HEAD + textwrap.dedent(script)}


@pytest.mark.parametrize(
    "script",
    [
        'print("torch>=2.8 is faster")\nsetup(install_requires=["torch>=2.4"], keywords=["torch"])',
        'setup(install_requires=open("deps/core.txt").readlines(), extras_require={"fast": ["torch>=2.8"]})',
        'setuptools.setup(install_requires=(Path(__file__).parent / "deps" / "core.txt").read_text())',
        'OLDEST = "2.4"\nsetup(**dict(name="a", install_requires=[f"torch>={OLDEST}", f"core=={version}"]))',
        'setup(extras_require={":python_version >= \'3\'": "torch>=2.4", "fast": more})',
        """
        needs = ["torch>=2.4"]
        if sys.platform == "win32":
            needs.append("pywin32")
        else:
            needs += ["triton"]
        if __name__ == "__main__":
            setup(install_requires=needs)
        """,
        """
        def read(name="requirements.txt"):
            found = []
            with open(os.path.join(os.path.dirname(os.path.abspath(__file__)), name)) as file:
                for line in file:
                    if not (line := line.strip()) or line.startswith("#"):
                        continue
                    found += read(line.split()[1]) if line.startswith("-r") else [line]
            return found
        setup(install_requires=read())
        """,
        """
        pins = {re.split("[<>=]", line)[0]: line for line in ["torch>=2.4", "torchvision>=0.22"]}
        extras = {}
        extras["pt"] = [pins[name] for name in ("torch",)]
        setup(extras_require=extras)
        """,
    ],
)
def test_what_can_be_followed(ends, script):
    assert ends(project(script)) == "2.4.0 to"


@pytest.mark.parametrize(
    "change",
    [
        'if os.getenv("NEW"): needs.append("torch>=2.8")',
        'if os.getenv("NEW"): needs = ["torch>=2.8"]',
        'if os.getenv("NEW"): needs[0] = "torch>=2.8"',
        'if os.getenv("NEW"): needs.remove("torch>=2.4")',
        'if os.getenv("NEW"): same = needs; same.clear()',
        'table = {"a": needs}\ntable[os.getenv("KEY")].append("torch<2.8")',
        'needs.append("torch==" + os.environ["VERSION"])',
        "from helper import adjust\nadjust(needs)",
        "from helper import needs",
        'def narrow(): needs.append("torch<2.8")\nif sys.argv: narrow()',
        'def choose():\n    if sys.argv: return ["torch"]\n    return needs\nneeds = choose()',
        'for name in ["a"]:\n    if sys.argv: break\n    needs = []',
        'try:\n    import torch\nexcept ImportError:\n    needs.append("torch<2.8")',
        'needs = open("missing.txt").readlines()',
        'if sys.argv: setup(install_requires=["torch"])',
        "def again(): return again() + again()\nneeds = again()",
        "print 'of Python 2'",
    ],
)
def test_what_only_a_build_could_tell_is_refused(ends, change):
    with pytest.raises(ProjectError, match="setup.py computes its dependencies .* give --torch"):
        ends(project(f'needs = ["torch>=2.4"]\n{change}\nsetup(install_requires=needs)'))


def test_the_script_is_not_run(ends, tmp_path):
    script = 'open("a", "w").write("")\nPath("b").touch()\nos.mkdir("c")\nsetup(install_requires=["torch>=2.4"])'
    assert ends(project(script)) == "2.4.0 to"
    assert {path.name for path in tmp_path.iterdir()} == {"deps", "requirements.txt", "setup.py"}
