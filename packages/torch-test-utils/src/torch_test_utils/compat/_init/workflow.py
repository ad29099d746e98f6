"""Writes the text of the GitHub workflow."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from .._errors import CommandError
from .._project.cells import Cell
from .rows import rows_of

# Actions are pinned by commit, because whoever controls an action's repository can move a tag.
_CHECKOUT = "actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1"
_SETUP_PYTHON = "actions/setup-python@5fda3b95a4ea91299a34e894583c3862153e4b97 # v7.0.0"
_UPLOAD = "actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0"
_DOWNLOAD = "actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1"
APPROVAL = "Require approval for all external contributors"
"""The GitHub repository setting that stops a pull request from a fork from running workflows until it is approved."""
# The results folder is not called "results", since a project may have committed a folder of that name.
_RESULTS = "torch-compat-results"
_SUMMARY_PYTHON = re.compile(r"""python-version:\s*["']?(3\.[0-9]+)""")


@dataclass(frozen=True)
class Workflow:
    cells: Sequence[Cell]
    python: str
    """The Python version of the summary job.

    The test jobs use it too, unless ``[tool.torch-compat]`` sets ``python``.
    """
    source: str
    """The argument that the jobs pass to ``pip install`` to get torch-test-utils."""
    branch: str
    shards: int = 1
    cuda_labels: Sequence[str] = ()
    nightly: Cell | None = None
    folder: str = ""
    """The project's path from the top of the repository."""
    output: str | None = None
    """The path of the workflow file, relative to the project, or None if it is at the default path."""
    needs_history: bool = False
    """True if the project computes its version from git, so the jobs must check out the whole history."""

    def text(self) -> str:
        jobs = {"tests": self._tests()}
        if self.cuda_labels:
            jobs["cuda"] = self._cuda()
        if self.nightly:
            jobs["nightly"] = self._nightly(self.nightly)
        jobs["summary"] = self._summary(list(jobs))
        return self._heading() + "\n".join(f"  {name}:\n{body}" for name, body in jobs.items())

    def _heading(self) -> str:
        defaults = f"\ndefaults:\n  run:\n    working-directory: {_string(self.folder)}\n" if self.folder else ""
        # GitHub treats a branch name as a glob, so escape it.
        branch = re.sub(r"[*?+\[\]!\\]", r"\\\g<0>", self.branch)
        return f"""\
# Written by `torch-compat init github`, and yours to edit. After a change to the versions in [tool.torch-compat],
# `torch-compat init github --update` rewrites the matrix rows and nothing else.
name: PyTorch compatibility

on:
  pull_request:
  merge_group:
  push:
    branches: [{_string(branch)}]
  schedule:
    - cron: "23 5 * * *"
  workflow_dispatch:

permissions: {{}}

concurrency:
  group: torch-compat-${{{{ github.workflow_ref }}}}-${{{{ github.event.pull_request.number || github.run_id }}}}
  cancel-in-progress: true

env:
  TORCH_COMPAT_SOURCE: {_string(self.source)}
{defaults}
jobs:
"""

    def _matrix(self, runner: str, cells: Sequence[Cell], device: str, shards: int) -> str:
        rows = "".join(f"          - {row.text()}\n" for row in rows_of(cells, device, shards))
        return f"""\
    name: ${{{{ matrix.name }}}}
    runs-on: {runner}
    timeout-minutes: 120
    permissions:
      contents: read
    strategy:
      fail-fast: false
      matrix:
        include:
{rows}"""

    def _tests(self) -> str:
        anchor = " &test-steps" if self.cuda_labels or self.nightly else ""
        history = "\n          fetch-depth: 0" if self.needs_history else ""
        results = shlex.quote(self._results)
        return f"""\
{self._matrix("ubuntu-latest", self.cells, "cpu", self.shards)}\
    env:
      UV_TORCH_BACKEND: cpu # the default Linux wheels bring 5 GB of CUDA libraries
    steps:{anchor}
      - uses: {_CHECKOUT}
        with:
          persist-credentials: false{history}
      - uses: {_SETUP_PYTHON}
        with:
          python-version: ${{{{ matrix.python }}}}
      - &install
        name: Install torch-compat
        run: python -m pip install "$TORCH_COMPAT_SOURCE"{self._at_top}
      - name: Test
        run: >-
          torch-compat run --verbose --results {results}
          --torch "$JOB_TORCH" --python "$JOB_PYTHON" --device "$JOB_DEVICE" --shard "$JOB_SHARD"
        env:
          JOB_TORCH: ${{{{ matrix.torch }}}}
          JOB_PYTHON: ${{{{ matrix.python }}}}
          JOB_DEVICE: ${{{{ matrix.device }}}}
          JOB_SHARD: ${{{{ matrix.shard }}}}
      - if: always()
        uses: {_UPLOAD}
        with:
          name: results-${{{{ matrix.name }}}}
          path: {_RESULTS}/${{{{ matrix.name }}}}.*
          overwrite: true
"""

    def _cuda(self) -> str:
        # Write the runner labels as a fromJSON() expression, because the linter actionlint rejects literal labels that
        # it does not know.
        runner = _quoted(f"${{{{ fromJSON('{json.dumps(list(self.cuda_labels))}') }}}}")
        return f"""\
    # This saves runner time, but is no protection: a pull request from a fork can edit it. To keep strangers' code off
    # these runners, choose "{APPROVAL}" in the repository's Settings > Actions > General.
    if: github.event_name != 'pull_request' || github.event.pull_request.head.repo.full_name == github.repository
{self._matrix(runner, self.cells, "cuda", self.shards)}\
    steps: *test-steps
"""

    def _nightly(self, cell: Cell) -> str:
        return f"""\
    continue-on-error: true
{self._matrix("ubuntu-latest", [cell], "cpu", self.shards)}\
    steps: *test-steps
"""

    def _summary(self, needs: list[str]) -> str:
        mark = f"torch-compat matrix --mark-missing {self._results}" + f" --shards {self.shards}" * (self.shards > 1)
        marks = f"      - name: Add the jobs that died before they had results\n        run: |\n          {mark}\n"
        failed = "needs.tests.result != 'success'"
        if self.nightly:
            marks += f"          {mark} --torch nightly --python {self.nightly.python}\n"
        if self.cuda_labels:
            marks += f"      - if: needs.cuda.result != 'skipped'\n        run: {mark} --device cuda\n"
            failed += " || (needs.cuda.result != 'success' && needs.cuda.result != 'skipped')"
        check = "torch-compat init github --check"
        if self.output:
            check = _string(f"{check} --output={shlex.quote(self.output)}")
        page = f"{self._results}/compatibility.html"
        return f"""\
    name: Summary
    needs: [{", ".join(needs)}]
    if: always()
    runs-on: ubuntu-latest
    timeout-minutes: 15
    permissions:
      contents: read
    steps:
      - uses: {_CHECKOUT}
        with:
          persist-credentials: false
      - uses: {_SETUP_PYTHON}
        with:
          python-version: "{self.python}"
      - *install
      - uses: {_DOWNLOAD}
        with:
          pattern: results-*
          path: {_RESULTS}
          merge-multiple: true
{marks}\
      - run: torch-compat report {self._results} --html {page} --markdown - >> "$GITHUB_STEP_SUMMARY"
      - uses: {_UPLOAD}
        with:
          name: compatibility
          path: {_RESULTS}/compatibility.html
          overwrite: true
      - name: Check that the rows above still match [tool.torch-compat]
        run: {check}
      - name: Fail if a job failed{", other than the nightly one" * bool(self.nightly)}
        if: {failed}
        run: exit 1
"""

    @property
    def _results(self) -> str:
        """The path of the results folder relative to the project. The folder is at the top of the repository."""
        return "../" * len(self.folder.split("/")) * bool(self.folder) + _RESULTS

    @property
    def _at_top(self) -> str:
        return "\n        working-directory: ." if self.folder else ""


def summary_python(workflow: str) -> str | None:
    """Return the Python version of the summary job in the ``workflow`` text, or None if there is none."""
    found = _SUMMARY_PYTHON.findall(workflow)
    return found[-1] if found else None


def _string(text: str) -> str:
    """Quote the user's ``text`` as a YAML string. Raise CommandError if GitHub would not take it literally."""
    # GitHub evaluates ${{ }} even inside quotes.
    if "${{" in text or not text.isprintable():
        raise CommandError(f"{text!r} cannot go into a workflow as plain text; remove any ${{{{ and control characters")
    return _quoted(text)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
