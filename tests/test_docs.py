"""The ```python blocks of the READMEs and the manual run, and links between pages lead somewhere."""

import re
import sys

import pytest

from tools.errors import ToolError
from tools.examples import example_source, run_examples
from tools.workspace import ROOT

PAGES = {
    page.relative_to(ROOT).as_posix(): page.read_text(encoding="utf-8")
    for pattern in ("*.md", "packages/*/README.md", "docs/**/*.md")
    for page in sorted(ROOT.glob(pattern))
}


@pytest.mark.parametrize("name", [name for name, text in PAGES.items() if example_source(text).strip()])
def test_examples(name):
    run_examples(PAGES[name], name, sys.executable)


def test_a_failing_example_is_reported_by_its_line_on_the_page():
    page = "Text\n```py\nnot code\n```\n```python\nx = 1\n```\n```python\nassert x == 2\n```\n"
    with pytest.raises(ToolError, match="line 9"):
        run_examples(page, "page.md", sys.executable)


def test_the_sites_navigation_lists_every_page():
    listed = re.findall(r"[\w/-]+\.md$", (ROOT / "mkdocs.yml").read_text(encoding="utf-8"), re.MULTILINE)
    assert sorted(f"docs/{page}" for page in listed) == sorted(name for name in PAGES if name.startswith("docs/"))


def test_links():
    links = [(name, link) for name, text in PAGES.items() for link in re.findall(r"\]\((?!\w+:)([^)#]+)", text)]
    assert links and [(name, link) for name, link in links if not ((ROOT / name).parent / link).exists()] == []
