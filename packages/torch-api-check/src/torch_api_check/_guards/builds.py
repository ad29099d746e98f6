"""Finds the version checks in the Python files that build a project's C++ extensions.

Such a check may choose the source files, as in ``sources = stable_abi if NEW_TORCH else legacy``. The lists of files
are seldom literal, so the checker cannot tell which files a check leaves out.
"""

import ast
from functools import cached_property

from .._source.scopes import start
from .conditions import Conditions
from .doubts import Doubt, Lack, where


class Builds:
    def __init__(self, conditions: Conditions) -> None:
        self._conditions, self._timeline = conditions, conditions.timeline

    def excuse(self, failing: int, working: int) -> str:
        """Return why the build may leave out a file on the old torch versions `failing`, or "" if it cannot.

        `working` is the versions on which the file compiles. A check counts if all of `failing` take the branch for
        older releases, and the file compiles on every version that takes the other branch.
        """
        for older in self._checks:
            newer = self._timeline.recorded & ~older.points
            if not failing & ~older.points and not newer & ~working:
                return older.reason
        return ""

    @cached_property
    def _checks(self) -> list[Doubt]:
        """A `Doubt` for each check, with the versions on which it gives another answer than on the newest torch."""
        world, found = self._conditions.world, []
        project = world.resolver.project
        for module in filter(None, map(project.load, project.mentioning("cpp_extension"))):
            for node in ast.walk(module.scope.node):
                if isinstance(node, (ast.If, ast.IfExp)):
                    scope = module.scope_at(start(node))
                    if world.dependence.of(node.test, scope).version:
                        answers = self._conditions.of(node.test, scope)
                        older = answers.given(not answers.false & self._timeline.newest).false
                        reason = f"a check of torch at {where(node, scope)} may leave this file out of the build"
                        found.append(Doubt(older, Lack.TOO_OLD, reason))
        return found
