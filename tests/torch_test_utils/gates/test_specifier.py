"""`torch_matches` compares release numbers only."""

import itertools
import sys

import pytest
import torch
from packaging.version import Version

from torch_test_utils import torch_matches
from torch_test_utils._common.versions import Specifier


@pytest.mark.parametrize(
    "version",
    ["2.5", "2.5.0", "2.5.0+cpu", "2.5.0a0+872d972e41.nv24.08", "2.5.0.dev20240801+cpu", "2.5.0.nv23.05", "2.5.0rc1"],
)
def test_a_build_counts_as_its_release(version):
    specs = [">=2.5", "==2.5", "==2.5.0", "<=2.5.0", "<2.5", ">2.5", ">2.5.0", "!=2.5"]
    assert [torch_matches(spec, version) for spec in specs] == [True] * 4 + [False] * 4


@pytest.mark.parametrize(
    ("spec", "matching"),
    [
        ("==2.7", "2.7.0 2.7.1"),
        ("==2.7.*", "2.7.0 2.7.1"),
        ("==2.7.0", "2.7.0"),
        ("<=2.7", "1.13.1 2.1.0 2.7.0 2.7.1"),
        ("<2.7", "1.13.1 2.1.0"),
        ("<2.7.1", "1.13.1 2.1.0 2.7.0"),
        (">2.7", "2.8.0 2.10.0 3.0.0"),
        (">2.7.0", "2.7.1 2.8.0 2.10.0 3.0.0"),
        (">=2.10", "2.10.0 3.0.0"),
        ("==2.1", "2.1.0"),
        ("!=2.7", "1.13.1 2.1.0 2.8.0 2.10.0 3.0.0"),
        ("==2.*", "2.1.0 2.7.0 2.7.1 2.8.0 2.10.0"),
        (" >= 2.7 , <3, != 2.8.* ", "2.7.0 2.7.1 2.10.0"),
        ("~=2.7.1", "2.7.1"),
        ("~=2.8", "2.8.0 2.10.0"),
        ("*", "1.13.1 2.1.0 2.7.0 2.7.1 2.8.0 2.10.0 3.0.0"),
    ],
)
def test_ranges(spec, matching):
    versions = ["1.13.1", "2.1.0", "2.7.0", "2.7.1", "2.8.0", "2.10.0", "3.0.0"]
    assert [version for version in versions if torch_matches(spec, version)] == matching.split()


@pytest.mark.parametrize(
    ("spec", "advice"),
    [
        ("2.7", '"==2.7" or "<=2.7"'),
        ("", "empty"),
        (">=2.7,", "empty"),
        ("=>2.7", "expected comparisons"),
        (">=2.4 <2.7", "joined by commas"),
        ("~=2", "expected comparisons"),
        ("==2.*.1", "expected comparisons"),
        (">=2.5.0a0", "release numbers only"),
        ("==2.5.0+cpu", "release numbers only"),
    ],
)
def test_a_bad_specifier_says_what_to_write(spec, advice):
    with pytest.raises(ValueError, match="bad torch specifier") as raised:
        torch_matches(spec, "2.7.0")
    assert advice in str(raised.value)


def test_numbers_and_nonsense_are_refused():
    with pytest.raises(TypeError, match="2.10 would be read as 2.1"):
        torch_matches(2.10, "2.7")
    with pytest.raises(TypeError, match="2.10 would be read as 2.1"):
        torch_matches(">=2.3", 2.10)
    with pytest.raises(ValueError, match="'nightly' is not a torch version"):
        torch_matches(">=2.3", "nightly")


def test_the_default_is_the_installed_torch():
    major, minor = Version(torch.__version__).release[:2]
    assert torch_matches(f"=={major}.{minor}")
    assert not torch_matches(f">{major}.{minor}", torch.__version__)


def test_without_torch_only_a_given_version_can_be_compared(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert torch_matches(">=2.3", "2.4")
    with pytest.raises(ModuleNotFoundError, match="torch is not installed"):
        torch_matches(">=2.3")


def test_emptiness_and_narrowing_agree_with_trying_every_release():
    releases = list(itertools.product(range(1, 4), range(5), range(4)))
    clauses = list(itertools.product(["==", "!=", "<", "<=", ">", ">="], [(2,), (2, 1), (2, 2), (2, 1, 0), (2, 1, 1)]))
    for first, second in itertools.product(clauses, repeat=2):
        both = Specifier((first, second))
        expected = [release for release in releases if both.matches(release)]
        assert both.is_empty() == (not expected), both
        narrowed = Specifier((first,)).narrowed(*second)
        assert [release for release in releases if narrowed and narrowed.matches(release)] == expected, both
