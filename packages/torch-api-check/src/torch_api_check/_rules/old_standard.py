"""old-standard: a build script that asks for an older C++ standard than a supported release's headers need."""

import ast
import itertools
import re
from collections.abc import Iterator, Sequence

from .._cpp.project import INCLUDES_A_MAIN_HEADER, CppProject
from .._guards.doubts import Lack, Question
from .._names.meanings import Foreign, OwnClass
from .._source.files import CPP_SUFFIXES
from .._source.parents import parents_of
from .._source.scopes import last_name, own_bindings, start
from .._uses.records import Use
from .sheet import Sheet

RULE = "old-standard"

_OPTION = re.compile(r"(?:--?std=|/std:)(?:c|gnu)\+\+([012]\d)")
_BUILDS = {"CppExtension", "CUDAExtension", "load", "load_inline"}
_TAKE_OPTIONS = {"extra_compile_args", "extra_cflags", "extra_cuda_cflags"}
_CUDA_SUFFIXES = (".cu", ".cuh")
_MAX_VARIABLES = 3
Suffixes = tuple[str, ...]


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
        assert isinstance(use.node, ast.expr)
        kinds = set(_compiled_files(use.node, CPP_SUFFIXES, sheet, _MAX_VARIABLES))
        if kinds and (has_own_source or any(map(project.includes_a_main_header, kinds))):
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


def _compiled_files(node: ast.expr, suffixes: Suffixes, sheet: Sheet, steps: int) -> Iterator[Suffixes]:
    """Follow the compiler option `node` to the calls that build a torch extension with it.

    For each call, yields the suffixes of the source files that are compiled with the option. On the way, the option may
    pass through at most `steps` variables or functions.
    """
    module, resolver = sheet.module, sheet.conditions.world.resolver
    statement, scope = module.statement_at(start(node)), module.scope_at(start(node))
    assert statement is not None
    for inner, outer in itertools.pairwise([node, *parents_of(node, statement, module)]):
        if isinstance(outer, ast.Compare) or last_name(getattr(outer, "func", None)) in ("remove", "replace", "index"):
            return
        key = outer.keys[outer.values.index(inner)] if isinstance(outer, ast.Dict) and inner in outer.values else None
        if getattr(key, "value", "") == "nvcc" or getattr(inner, "arg", "") == "extra_cuda_cflags":
            suffixes = _CUDA_SUFFIXES
        if isinstance(outer, ast.Call) and getattr(inner, "arg", "") in _TAKE_OPTIONS:
            # The `Extension` of setuptools or Cython, or a subclass of it, builds without torch.
            if not isinstance(resolver.expression(outer.func, scope), (Foreign, OwnClass)):
                yield suffixes
            return
    if re.search(r"""\[["']nvcc["']\]""", module.text.lines[statement.lineno - 1]):
        suffixes = _CUDA_SUFFIXES
    holders = [getattr(scope.node, "name", "")] if isinstance(statement, ast.Return) else own_bindings(statement)
    for name in {name.rpartition(".")[2] for name in holders} - {""} if steps else ():
        for read in module.nodes_near(name):
            is_read = last_name(read) == name and isinstance(getattr(read, "ctx", None), ast.Load)
            if is_read and isinstance(read, ast.expr) and module.statement_at(start(read)) is not statement:
                yield from _compiled_files(read, suffixes, sheet, steps - 1)
