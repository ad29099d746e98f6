"""old-standard: a build script that compiles an extension as an older C++ than a supported release's headers accept."""

import ast
import re
from collections.abc import Sequence

from .._cpp.project import INCLUDES_A_MAIN_HEADER, CppProject
from .._guards.doubts import Lack, Question
from .._guards.reach import parents_of
from .._source.files import CPP_SUFFIXES
from .._source.scopes import last_name, start
from .._uses.records import Use
from .sheet import Sheet

RULE = "old-standard"

_OPTION = re.compile(r"(?:--?std=|/std:)(?:c|gnu)\+\+([012]\d)")
_BUILDS = {"CppExtension", "CUDAExtension", "load", "load_inline"}


def check(uses: Sequence[Use], project: CppProject, sheet: Sheet) -> None:
    module = sheet.module
    if "cpp_extension" not in module.text.source or RULE not in sheet.rules:
        return
    builders = {use.name[-1] for use in uses if use.name[1:3] == ("utils", "cpp_extension")} & _BUILDS
    options = []
    for node in module.nodes_near("std") if builders else ():
        if isinstance(node, ast.Constant) and (option := _OPTION.fullmatch(str(node.value))):
            options.append((Use(("torch",), 1, node), int(option[1])))
    # `load_inline` adds torch/extension.h to the sources that it is given.
    has_own_source = "load_inline" in builders or INCLUDES_A_MAIN_HEADER.search(
        module.text.source.encode(errors="replace")
    )
    for use, year in options:
        around = _around(use, sheet)
        if not _is_only_tested(around) and (
            has_own_source or project.includes_a_main_header(_compiled_with(use, around))
        ):
            _check_option(use, year, options, sheet)


def _check_option(use: Use, year: int, options: Sequence[tuple[Use, int]], sheet: Sheet) -> None:
    standards, timeline = sheet.api.cpp_standards(), sheet.timeline
    accepts = sum(points for needed, points in standards.items() if needed <= year)
    failing, unchecked, reason = sheet.failing(
        use, sum(standards.values()) & ~accepts, accepts or timeline.past, "", ""
    )
    for other, later in options:
        enough = sum(points for needed, points in standards.items() if needed <= later)
        if replaced := sheet.reaching(other, failing & enough, Question(Lack.TOO_OLD)).reached:
            failing, unchecked = failing & ~replaced, unchecked | replaced
            reason = f"the file also has an option for C++{later}, which may take its place"
    name = f"C++{year:02}"
    sheet.add_unchecked(use.node, RULE, name, unchecked, reason)
    if failing := failing & sheet.supported:
        needs = (
            f"C++{each} on {timeline.describe(points & failing)}"
            for each, points in sorted(standards.items())
            if points & failing
        )
        message = f"This compiles as {name}, but torch's headers need {' and '.join(needs)}"
        sheet.add(use.node, RULE, name, failing, message, "Remove the option: torch then passes the right one itself.")


def _around(use: Use, sheet: Sheet) -> list[ast.AST]:
    assert isinstance(use.node, ast.expr)
    statement = sheet.module.statement_at(start(use.node))
    assert statement is not None
    return parents_of(use.node, statement, sheet.module)


def _is_only_tested(around: Sequence[ast.AST]) -> bool:
    """Whether the code looks for the option or takes it out, as opposed to passing it."""
    parent = around[0]
    return isinstance(parent, ast.Compare) or last_name(getattr(parent, "func", None)) in ("remove", "replace", "index")


def _compiled_with(use: Use, around: Sequence[ast.AST]) -> tuple[str, ...]:
    """The suffixes of the files that an option is for. One under "nvcc" or `extra_cuda_cflags` is for CUDA files."""
    for inner, outer in zip([use.node, *around], around, strict=False):
        key = outer.keys[outer.values.index(inner)] if isinstance(outer, ast.Dict) and inner in outer.values else None
        if getattr(key, "value", "") == "nvcc" or getattr(outer, "arg", "") == "extra_cuda_cflags":
            return ".cu", ".cuh"
    return CPP_SUFFIXES
