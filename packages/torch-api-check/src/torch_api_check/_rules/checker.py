"""Runs the rules on the files of one project, one file after another, in one process.

A `Sheet` holds what a rule may ask about the file being checked, and collects the findings.
"""

import ast
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from .._cpp.project import CppProject
from .._data.api import Api
from .._errors import CheckError
from .._evaluation.evaluation import World
from .._findings import Finding, Place, Unchecked
from .._fixes.edits import Fix
from .._fixes.imports import left_unused
from .._guards.builds import Builds
from .._guards.callers import Callers
from .._guards.conditions import Conditions
from .._guards.own_calls import BackendCalls, ConditionalCalls, OwnCalls
from .._guards.reach import Reach
from .._names.dependence import Dependence
from .._names.patches import Patches
from .._names.resolver import Resolver
from .._source.files import CPP_SUFFIXES
from .._source.notebook import read_notebook
from .._source.project import Project
from .._source.scopes import Module, start
from .._source.text import TOO_DEEP, Unreadable, parse, read_python
from .._uses.lookups import Lookups
from .._uses.records import Check
from .._uses.statements import Walk
from . import (
    changed_default,
    changed_override,
    cpp_files,
    dead_check,
    deprecated,
    missing_argument,
    missing_name,
    old_standard,
    wrong_check,
)
from .outcome import Outcome
from .sheet import Analysis, Sheet

USE_RULES = (missing_name.check, missing_argument.check, changed_default.check, deprecated.check)
CHECK_RULES = (wrong_check.check, dead_check.check)
"""The rules for version checks. Only the first rule that applies to a check reports it."""


class Checker:
    def __init__(self, api: Api, root: Path, *, only_files: bool, edited: Mapping[Path, bytes] | None = None) -> None:
        """With ``--fix``, `edited` holds the new contents of the files that have been fixed so far."""
        self._project = Project(root, edited)
        self._cpp = CppProject(self._project)
        resolver = Resolver(self._project)
        self._world = World(api, resolver, Dependence(resolver))
        conditions = Conditions(self._world)
        self._builds = Builds(conditions)
        reach = Reach(conditions)
        callers = Callers(conditions, reach, across_files=True)
        for_minimum = Callers(conditions, reach, across_files=False) if only_files else callers
        own_calls = [OwnCalls(conditions, reach, by_member=each) for each in (True, False)]
        self._analysis = Analysis(
            api,
            conditions,
            reach,
            callers,
            Patches(resolver),
            for_minimum,
            own_calls,
            conditional_calls=ConditionalCalls(conditions, reach, only_feature_tests=False),
            feature_calls=ConditionalCalls(conditions, reach, only_feature_tests=True),
            backend_calls=BackendCalls(conditions, reach),
        )

    def release(self) -> None:
        self._project.release()

    def walks(self, path: Path, outcome: Outcome) -> Iterator[tuple[Module, Walk]]:
        """Parse the file or notebook at `path`, and yield each module in it with the `Walk` that lists its uses.

        An error in reading the file is recorded in `outcome`.
        """
        try:
            if path.suffix == ".ipynb":
                texts, skipped = read_notebook(path, self._project.edited.get(path))
                outcome.unchecked += [
                    Unchecked(Place(path, cell, 0, 0, 0, ""), "", (), cause) for cell, cause in skipped
                ]
                modules = [Module(path, text) for text in texts]
            else:
                modules = [] if path.suffix in CPP_SUFFIXES else [self._project.open(path)]
            for module in modules:
                yield module, Walk(module, Lookups(self._world.api, self._world.resolver, module))
        except Unreadable as error:
            outcome.failure = str(error)
        except RecursionError:
            outcome.failure = TOO_DEEP
        finally:
            self._project.close(path)

    def check(self, path: Path, supported: int, rules: Collection[str]) -> Outcome:
        outcome = Outcome()
        try:
            if path.suffix in CPP_SUFFIXES:
                root, api = self._project.root, self._world.api
                return cpp_files.check(path, root, api, self._cpp, self._builds, supported, rules)
            for module, walk in self.walks(path, outcome):
                sheet = Sheet(self._analysis, module, supported, rules)
                for use in walk.uses:
                    for rule in USE_RULES:
                        rule(use, sheet)
                for override in walk.overrides:
                    changed_override.check(override, sheet)
                old_standard.check(walk.uses, self._cpp, sheet)
                self._apply_check_rules(walk.checks, sheet)
                outcome.findings += sheet.findings
                outcome.unchecked += sheet.unchecked
                outcome.needs += sheet.needs
                outcome.fixes += self._fixes(sheet)
        except RecursionError:
            return Outcome(failure=TOO_DEEP)
        except Unreadable as error:
            return Outcome(failure=str(error))
        except CheckError:
            raise
        # An uncaught exception would exit with status 1, which is reserved for errors found in the checked source.
        except Exception as error:
            return Outcome(failure=f"torch-api failed on it with {error!r}. Please report this, and exclude the file")
        return outcome

    def _fixes(self, sheet: Sheet) -> Iterator[tuple[Finding | None, Fix]]:
        module, project = sheet.module, self._project
        for finding, fix in sheet.fixes:
            readers = (path for name in fix.settles - fix.local - {""} for path in project.mentioning(name))
            yield finding, fix._replace(readers=frozenset(readers))
        # Remove the imports that earlier fixes left unused. Skip notebooks, where a magic or an unparsed cell may still
        # need them.
        if module.path in project.edited and not module.text.origins:
            before = parse(read_python(module.path).source)
            yield from ((None, fix) for fix in left_unused(module, before, self._world.resolver))

    def _apply_check_rules(self, checks: Sequence[Check], sheet: Sheet) -> None:
        """Run `CHECK_RULES` on each possible version check in `checks`.

        If checks are nested, only the innermost one that breaks a rule is reported. This relies on `checks` listing
        each check after those inside it.
        """
        deciding = {check.node: check.decides for check in checks if check.decides}
        last_reported: dict[int, ast.expr] = {}
        for node in dict.fromkeys(check.node for check in checks):
            scope = sheet.module.scope_at(start(node))
            if not self._world.dependence.of(node, scope).depends_on_torch:
                continue
            for index, rule in enumerate(CHECK_RULES):
                if index in last_reported and _contains(node, last_reported[index]):
                    break
                if rule(Check(node, deciding.get(node)), scope, sheet):
                    last_reported[index] = node
                    break


def _contains(outer: ast.expr, inner: ast.expr) -> bool:
    outer_end, inner_end = ((node.end_lineno or 0, node.end_col_offset or 0) for node in (outer, inner))
    return start(outer) <= start(inner) and inner_end <= outer_end
