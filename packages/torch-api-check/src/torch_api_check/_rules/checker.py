"""Checking the files of one project, one after another, in one process."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from .._data.api import Api
from .._findings import Finding, Need
from .._guards.callers import Callers
from .._guards.conditions import Conditions
from .._guards.reach import Reach
from .._source.project import Project
from .._source.scopes import Module
from .._source.text import TOO_DEEP, Unreadable
from .._uses.lookups import ProjectLookups
from .._uses.statements import Walk
from .checks import CheckRules
from .names import NameRules
from .sheet import Sheet


class Outcome(NamedTuple):
    findings: Collection[Finding] = ()
    needs: Sequence[tuple[int, Need]] = ()
    failure: str | None = None


class Checker:
    def __init__(self, api: Api, project: Project, rules: Collection[str], *, only_files: bool) -> None:
        self._api, self._project, self._rules = api, project, rules
        self._conditions = Conditions(api, project)
        reach = Reach(self._conditions)
        callers = Callers(project, self._conditions, reach, across_files=True)
        for_minimum = Callers(project, self._conditions, reach, across_files=False) if only_files else callers
        self._names = NameRules(api, project, reach, callers, for_minimum)
        self._checks = CheckRules(self._conditions, reach)

    @contextmanager
    def walked(self, path: Path) -> Iterator[tuple[Module, Walk]]:
        """Parse and walk a file.

        Raises:
            Unreadable: If it cannot be read or parsed, or nests too deeply.
        """
        try:
            module = self._project.open(path)
            yield module, Walk(module, ProjectLookups(self._api, self._conditions, module))
        except RecursionError:
            raise Unreadable(TOO_DEEP) from None
        finally:
            self._project.close(path)

    def check(self, path: Path, supported: int) -> Outcome:
        try:
            with self.walked(path) as (module, walk):
                sheet = Sheet(module, self._api.timeline, supported, self._rules)
                for use in walk.uses:
                    self._names.apply(use, sheet)
                self._checks.apply(walk.checks, sheet)
        except Unreadable as error:
            return Outcome(failure=str(error))
        except Exception as error:  # A traceback would end with status 1, which means that the source has errors.
            return Outcome(failure=f"torch-api failed on it with {error!r}. Please report this, and exclude the file")
        return Outcome(sheet.findings, sheet.needs)
