"""The table in docs/internals/stored-formats.md lists exactly the names of ours that pickles hold."""

import io
import pickle
import re
from pathlib import Path

from tests.stored import make

PAGE = Path(__file__).parents[2] / "docs/internals/stored-formats.md"
PACKAGES = tuple(package.__name__ for package in make.PACKAGES)
#: These hold every public name, which the page covers in a sentence.
PUBLIC = ("public-names", "errors")


def names_in(data):
    found = set()

    class Reader(pickle.Unpickler):
        def find_class(self, module, name):
            found.add((module, name))
            return super().find_class(module, name)

    Reader(io.BytesIO(data)).load()
    return {(module, name) for module, name in found if module.startswith(PACKAGES)}


def test_the_table_has_the_names_in_stored_and_in_new_pickles():
    pickles = [
        file.read_bytes() for file in Path(__file__).parent.glob("*/pickles/*.pickle") if file.stem not in PUBLIC
    ]
    for objects in (make.scope_objects, make.plan_objects, make.hook_objects, make.utils_objects):
        pickles += [pickle.dumps(value) for _, value in objects()]
    rows = re.findall(r"^\| `([\w.]+)` \| (`.*`) \|$", PAGE.read_text(encoding="utf-8"), re.MULTILINE)
    listed = {(module, name) for module, names in rows for name in re.findall(r"`(\w+)`", names)}
    assert listed == set().union(*map(names_in, pickles))
