"""A setup.py is read exactly or refused, and is never run."""

import ast
import itertools
import random
import textwrap

import pytest

from common.errors import ProjectError
from common.requirement_lines import may_limit_torch
from common.setup_script import setup_calls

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
        'setup(install_requires=["torch>=2.4", "faiss-gpu" if sys.argv else "faiss"] + (["a"] if sys.argv else []))',
        'more = []\nif sys.argv: more = ["triton"]\nsetup(install_requires=["torch>=2.4", *more])',
        """
        def listed(*names):
            return [name + ">=2.4" for name in names]
        extras = {"pt": listed("torch"), "all": listed("numpy")}
        if sys.version_info < (3, 14):
            extras["ray"] = listed("ray")
            extras["all"] += extras["ray"]
        setup(extras_require=extras)
        """,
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
        "if sys.argv: from helper import needs",
        'needs.append("numpy" if sys.argv else "torch<2.8")',
        'needs += [] if sys.argv else ["torch<2.8"]',
        'more = []\nwhile sys.argv:\n    needs += more\n    more.append("torch<2.8")',
        'table = {"a": needs}\nif sys.argv: table["a"] = []\nneeds = table["a"]',
        'table = {"a": needs}\nif sys.argv: table[sys.argv[0]] = []\nneeds = table["a"]',
        'table = {"a": needs}\nif sys.argv:\n    for each in table.values(): each.append("torch<2.8")',
        'def narrow(): needs.append("torch<2.8")\nif sys.argv: narrow()',
        'def choose():\n    if sys.argv: return ["torch"]\n    return needs\nneeds = choose()',
        'for name in ["a"]:\n    if sys.argv: break\n    needs = []',
        'try:\n    import torch\nexcept ImportError:\n    needs.append("torch<2.8")',
        'needs = open("missing.txt").readlines()',
        'if sys.argv: setup(install_requires=["torch"])',
        "def again(): return again() + again()\nneeds = again()",
    ],
)
def test_what_only_a_build_could_tell_is_refused(ends, change):
    with pytest.raises(ProjectError, match="setup.py computes its dependencies .* give --torch"):
        ends(project(f'needs = ["torch>=2.4"]\n{change}\nsetup(install_requires=needs)'))


def test_a_script_of_that_name_which_builds_nothing_is_passed_over(ends):
    assert ends(FILES | {"setup.py": "import data\ndata.download()"}) == "2.4.0 to"


def test_the_script_is_not_run(ends, tmp_path):
    script = 'open("a", "w").write("")\nPath("b").touch()\nos.mkdir("c")\nsetup(install_requires=["torch>=2.4"])'
    assert ends(project(script)) == "2.4.0 to"
    assert {path.name for path in tmp_path.iterdir()} == {"deps", "requirements.txt", "setup.py"}


CHANGES = """
    L.append(S); L.extend(M); L += M; L = M; L = [S]; L = L + M; L = [*M, S]; L.insert(0, S); L[:] = M; L = list(M)
    L.append(S if F else S); L += M if F else []; L = M if F else L; grow(L); L = grown(M); L = same(M); L.clear()
    table["x"] = L; table["x"] += M; L = table["x"]; table["x"].append(S); table.update(x=L); L, M = M, L
    L = [each for each in M if each != S]; L = table.get("x"); F and L.append(S); same(L).append(S); del L[:]
    """
FRAMES = ["{}", "{}", "if F: {}", "for _ in [1, 2]: {}", "for _ in range(F * 2): {}", "if F: {}\nelse: {}"]
START = """
a, b, table = ["torch>=2.4"], ["numpy"], {"x": ["scipy"]}
def grow(items): items.append("torch<2.9")
def grown(items): return items + ["tqdm"]
def same(items): return items
"""


def random_script(chance):
    words = {"L": ["a", "b"], "M": ["a", "b"], "S": ['"rich"', '"torch<2.8"'], "F": ["flags[0]", "flags[1]"]}
    changes = [change.strip() for change in CHANGES.strip().replace("\n", ";").split(";")]
    text = "\n".join(chance.choice(FRAMES).format(*chance.choices(changes, k=2)) for _ in range(chance.randint(1, 3)))
    return START + "".join(chance.choice(words.get(c, [c])) for c in text) + "\nsetup(install_requires=a)"


def about_torch(items):
    return {item for item in items if isinstance(item, str) and item.startswith("torch")}


def test_a_list_that_is_read_as_certain_is_what_every_real_run_gives(tmp_path):
    chance, certain = random.Random(0), 0
    for _ in range(400):
        script = random_script(chance)
        read = setup_calls(ast.parse(script), tmp_path)[0]["install_requires"]
        if isinstance(read, list) and not any(may_limit_torch(each.prefix) for each in read if type(each) is not str):
            certain += 1
            for flags in itertools.product([0, 1], repeat=2):
                real = {}
                exec(script, {"flags": flags, "setup": real.update})
                assert about_torch(real["install_requires"]) == about_torch(read), script
    assert certain > 120
