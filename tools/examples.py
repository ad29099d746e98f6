"""Runs the ```python blocks of a Markdown page."""

import re
import tempfile
from pathlib import Path

from tools.commands import run
from tools.errors import ToolError

_TIMEOUT = 600


def example_source(markdown: str) -> str:
    """Return the Python blocks of `markdown`. Other lines become blank, so tracebacks show the page's line numbers."""
    lines, inside = [], False
    for line in markdown.splitlines():
        fence = line.startswith("```")
        lines.append(line if inside and not fence else "")
        if fence:
            inside = not inside and line.strip() == "```python"
    return "\n".join(lines) + "\n"


def run_examples(markdown: str, name: str, python: str | Path) -> None:
    """Run the Python blocks of `markdown` as one file in an empty folder, with pytest if they define tests."""
    source = example_source(markdown)
    if not source.strip():
        raise ToolError(f"{name} has no example to run. Add a ```python block.")
    runner = ["-m", "pytest", "-q", "--strict-markers"] if re.search(r"^def test_", source, re.MULTILINE) else []
    with tempfile.TemporaryDirectory(prefix="example-") as folder:
        Path(folder, "example.py").write_text(source, encoding="utf-8")
        failure = f"The example in {name} failed. The line numbers below are those of that page."
        run([python, *runner, "example.py"], failure=failure, cwd=Path(folder), timeout=_TIMEOUT)
