"""Lists the parts of torch's API that come from C++: the operators under ``torch.ops.aten``, and the headers."""

import re
from pathlib import Path
from typing import Any

_OPERATORS = "torch.ops:aten"
_ANY_OPERATOR = "torch.ops:operator"
_HEADERS = "<include>"
_WORDS = "<cpp>"
_COMMENT = re.compile(rb"//[^\n]*|/\*.*?\*/", re.DOTALL)
# The include directories that torch.utils.cpp_extension and torch's CMake files pass to the compiler.
_INCLUDE_PATH = ("include", "include/torch/csrc/api/include")


def operators(torch: Any) -> dict[str, dict[str, str]]:
    """List the operators under ``torch.ops.aten`` and the overloads of each, in the format of `_recorder`."""

    def ordinary_attributes(value: object) -> dict[str, str]:
        """Return the attributes of `value`, apart from the operators and overloads that it has cached."""
        own = (name for name, held in vars(value).items() if not type(held).__module__.startswith("torch._ops"))
        return dict.fromkeys(["<self>", *own, *(set(dir(type(value))) - set(dir(object)))], "v")

    if (aten := getattr(getattr(torch, "ops", None), "aten", None)) is None:
        return {}
    found = {_OPERATORS: ordinary_attributes(aten), _ANY_OPERATOR: ordinary_attributes(aten.add)}
    for schema in torch._C._jit_get_all_schemas():
        library, _, name = schema.name.partition("::")
        if library == "aten":
            namespace = f"{_OPERATORS}.{name}"
            found[_OPERATORS][name] = f"o{namespace}"
            found.setdefault(namespace, {"<bases>": _ANY_OPERATOR})[schema.overload_name or "default"] = "v"
    return found


def headers(folder: Path) -> dict[str, dict[str, str]]:
    """List the header files in torch's `folder`, under keys such as ``<ATen/ATen.h>``. Return {} if it has none."""
    roots = [folder / part for part in _INCLUDE_PATH]
    found = {f"<{path.relative_to(root).as_posix()}>": "v" for root in roots for path in root.rglob("*.*")}
    return {_HEADERS: {"<self>": "v", **found}} if found else {}


def declarations(folder: Path) -> dict[str, dict[str, str]]:
    """List every identifier in torch's own headers. A name that is not in this list cannot be declared by them.

    The extra key ``<standard>`` holds ``v`` followed by the oldest C++ standard that the headers accept, as in ``v17``.
    """
    words: set[bytes] = set()
    for part in ("ATen", "c10", "caffe2", "torch", "THC"):
        for path in (folder / "include" / part).rglob("*.*"):
            words.update(re.findall(rb"\b[A-Za-z_]\w*", _COMMENT.sub(b" ", path.read_bytes())))
    if not (main := folder / "include/ATen/ATen.h").is_file():
        return {}
    standard = re.search(r"#error C\+\+(\d\d)", main.read_text(encoding="utf-8"))
    found = dict.fromkeys(["<self>", *map(bytes.decode, words)], "v")
    return {_WORDS: found | ({"<standard>": f"v{standard[1]}"} if standard else {})}
