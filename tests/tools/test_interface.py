"""A release refuses to lose a command, option, marker, fixture or nox session."""

import pytest

from tests.sure_release.repos import FIRST_DATE, FIRST_VERSION, SECOND_DATE
from tests.tools.repos import PYPROJECT
from tools.errors import ToolError
from tools.interface import snapshots

SOURCE = "packages/sample-one/src/sample_one"
ENTRY_POINTS = """dependencies = ["pytest"]
scripts = { greet = "sample_one._cli:main" }
entry-points.pytest11 = { greeting = "sample_one._plugin" }
"""
CLI = """
import argparse

def main():
    parser = argparse.ArgumentParser()
    say = parser.add_subparsers().add_parser("say", epilog="Exit status: 0 said, 3 hoarse.")
    say.add_argument("--volume", choices=["low", "high"])
    say.add_argument("--twice", action="store_true")
    parser.parse_args()
"""
PLUGIN = """
import pytest

def pytest_addoption(parser):
    parser.addoption("--greet-all")
    parser.addini("greeting_file", "")

def pytest_configure(config):
    config.addinivalue_line("markers", "greets(name, *, loud=False): says hello")

@pytest.fixture
def greeter(): ...
"""
LOST = {
    "command greet say: exit status 3",
    "command greet say: option --volume high",
    "command greet say: option --twice",
    "pytest fixture greeter",
    "pytest marker greets: argument loud, optional",
    "pytest marker greets: argument name, at position 1",
    "pytest option --greet-all",
    "pytest setting greeting_file",
}
KEPT = {"command greet say: option --volume low", "pytest marker greets: argument loud", "pytest plugin greeting"}


def lost(done):
    assert done.returncode == 1
    listing = done.stdout.partition("has promised:\n")[2].partition("\nRestore it")[0]
    return {line.strip() for line in listing.splitlines()}


def test_what_the_last_release_promised_counts_even_if_its_line_is_deleted(repo):
    repo.write("packages/sample-one/pyproject.toml", PYPROJECT.format(name="sample-one") + ENTRY_POINTS)
    repo.write(f"{SOURCE}/_cli.py", CLI)
    repo.write(f"{SOURCE}/_plugin.py", PLUGIN)
    repo.write("interface/sample-one.txt", snapshots.render(LOST | KEPT))
    repo.commit(FIRST_DATE)
    repo.release("sample-one")
    repo.git("tag", f"sample-one-v{FIRST_VERSION}")

    repo.write(f"{SOURCE}/_cli.py", CLI.replace("3 ", "4 ").replace(', "high"', "").replace("store_true", "store"))
    plugin = PLUGIN.replace("greeter", "host").replace("name, *, loud=False", "*, name, loud")
    repo.write(f"{SOURCE}/_plugin.py", plugin.replace("-all", "-each").replace("_file", "_path"))
    repo.write("interface/sample-one.txt", snapshots.render(KEPT))
    repo.commit(SECOND_DATE)
    assert lost(repo.release("sample-one", check=False)) == LOST
    assert repo.dist == {}
    repo.release("sample-one", *(f"--accept-api-change={item}" for item in LOST))


def test_a_lost_nox_session_or_release_option_stops_the_release(repo):
    gone = {"nox session gone", "command nox -s release: option --gone"}
    repo.write(
        "interface/nox.txt", snapshots.render({"nox session lint", "command nox -s release: option --upload", *gone})
    )
    repo.commit(SECOND_DATE)
    assert lost(repo.release(check=False)) == gone


def test_a_snapshot_saved_on_windows_reads_the_same_and_a_newer_one_is_refused():
    text = snapshots.render(KEPT)
    assert snapshots.parse("\ufeff" + text.replace("\n", " \r\n"), "any") == KEPT
    with pytest.raises(ToolError, match="must begin with `format 1`"):
        snapshots.parse(text.replace("format 1", "format 2"), "any")
