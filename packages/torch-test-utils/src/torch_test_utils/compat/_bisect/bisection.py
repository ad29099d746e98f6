"""``torch-compat bisect``: find the release at which a test's outcome changes."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..._common.text import counted
from ..._common.versions import Release, dotted, release_of
from .._command import say
from .._errors import CommandError, NoResult
from .._project.cells import choose_cells
from .._run.installation import Installation
from .._run.probe import run_without_gates
from .._run.progress import Selection
from .search import Search, minors
from .trial import Outcome, outcome_of

FOUND, ENDS_AGREE, INEXACT = 0, 1, 3


@dataclass
class Bisection:
    test: str
    installation: Installation
    python: str | None
    """The Python version that ``--python`` asked for, if any."""
    interpreter: str | None
    pytest_arguments: Sequence[str]
    timeout: float
    issue: str | None
    outcomes: dict[Release, Outcome] = field(default_factory=dict)
    installs: int = 0

    def run(self, first: Release, last: Release) -> int:
        """Bisect between the releases ``first`` and ``last``, and return the command's exit code.

        Progress goes to stderr. Only the resulting ``torch_xfail`` marker goes to stdout, so that it can be piped.
        """
        path = self.test.partition("::")[0]
        if not Path(path).exists() and "--pyargs" not in self.pytest_arguments:
            raise CommandError(f"there is no {path}; give a pytest id such as tests/test_model.py::test_step")
        count = len(minors(first, last))
        say(
            f"Bisecting {self.test} over {counted(count, 'minor')} of torch: "
            f"about {3 + max(count - 2, 0).bit_length()} installs."
        )
        old, new = self._end(first), self._end(last)
        if self.outcomes[old].failed == self.outcomes[new].failed:
            self._say_ends_agree(old, new)
            return ENDS_AGREE

        search = Search(old, new, old_ends_minor=len(first) == 2)
        while (wanted := search.next()) is not None:
            try:
                got = self._try(wanted)
            except NoResult as problem:
                say(f"  no result, so it is left out: {problem}")
                search.unusable.add(wanted)
            else:
                search.record(wanted, got, like_old=self.outcomes[got].failed == self.outcomes[old].failed)
        self._conclude(search)
        return INEXACT if search.between() else FOUND

    def _end(self, wanted: Release) -> Release:
        try:
            return self._try(wanted)
        except NoResult as problem:
            raise CommandError(
                f"no result for torch {dotted(wanted)}, an end of the range: {problem}\n"
                "If this release cannot work here, choose another end, or another interpreter with --python."
            ) from problem

    def _try(self, wanted: Release) -> Release:
        self.installs += 1
        say(f"[{self.installs}] torch {dotted(wanted)}{'.*' if len(wanted) == 2 else ''}")
        project, settings = self.installation.project, self.installation.settings
        cells = choose_cells(project, settings, [dotted(wanted)], [self.python] if self.python else [])
        run, notes = run_without_gates(
            self.installation,
            next((cell for cell in cells if not cell.missing_wheel), cells[0]),
            Selection(start=self.test),
            ["--runxfail", *self.pytest_arguments],
            interpreter=self.interpreter,
            timeout=self.timeout,
        )
        outcome = outcome_of(run, notes)
        assert run.torch is not None
        release = release_of(run.torch.version)
        say(f"  {dotted(release)} {self.outcomes.setdefault(release, outcome)}")
        return release

    def _say_ends_agree(self, old: Release, new: Release) -> None:
        verb = "fails" if self.outcomes[old].failed else "passes"
        say(f"\nBoth ends agree: the test {verb} on torch {dotted(old)} and on {dotted(new)}.")
        if self.outcomes[old].errors != self.outcomes[new].errors:
            say("It fails in different ways, though, so it may well pass in between. Try a narrower range.")
        else:
            say("Releases in between were not tried. If the outcome may have changed and changed back, move one end.")

    def _conclude(self, search: Search) -> None:
        old, new = self.outcomes[search.old], self.outcomes[search.new]
        say(f"\nThe outcome changes between torch {dotted(search.old)} and {dotted(search.new)}:")
        say(f"  {dotted(search.old)} {old}\n  {dotted(search.new)} {new}")
        if untested := search.between():
            names = ", ".join(map(dotted, untested))
            say(f"The boundary is not exact: {names} gave no result. The gate leaves that out.")

        failures = {release: outcome for release, outcome in sorted(self.outcomes.items()) if outcome.failed}
        errors = list(dict.fromkeys(error for outcome in failures.values() for error in outcome.errors))
        if len({outcome.errors for outcome in failures.values()}) > 1:
            say("The test does not always fail in the same way, so more than one change may be involved:")
            for release, outcome in failures.items():
                say(f"  {dotted(release)} {outcome}")

        spec = failing_range(search, fixed=old.failed)
        if old.table and self.issue in (None, old.issue):
            say(f'In the registry, under {old.table}:\n  torch = "{spec}"\n  raises = {json.dumps(errors)}')
        say(f"The gate, which takes it that nothing changes {'before' if old.failed else 'after'} the range:")
        if any(outcome.needs_isolation for outcome in failures.values()):
            print("@pytest.mark.isolated")
        issue = json.dumps(self.issue or old.issue or "pytorch/pytorch#NUMBER", ensure_ascii=False)
        # Write an exception class that is not a builtin as a string, so that the marker needs no import.
        names = ", ".join(json.dumps(error) if "." in error else error for error in errors)
        print(
            f'@pytest.mark.torch_xfail("{spec}", issue={issue}, raises={names if len(errors) == 1 else f"({names})"})'
        )


def failing_range(search: Search, fixed: bool) -> str:
    if fixed:
        whole_minor = search.old_ends_minor and search.old[:2] != search.new[:2]
        return f"<={dotted(search.old[:2] if whole_minor else search.old)}"
    return f">={dotted(search.new[:2] if search.new[2] == 0 else search.new)}"
