"""A small project for `torch-compat run`, and readers for the result file that it writes for each torch version."""

import sys
from pathlib import Path

from tests.torch_test_utils.compat.wheelhouse import BUILD_SYSTEM
from torch_test_utils._core.results import read_run

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
PROJECT = f'{BUILD_SYSTEM}[project]\nname = "sample"\nversion = "1"\n'


def results(torch, suffix="", folder="results"):
    return read_run(Path(folder, f"torch-{torch}-py{PYTHON}{suffix}.json"))


def outcomes(torch, suffix=""):
    return {test.rpartition("::")[2]: result.outcome for test, result in results(torch, suffix).tests.items()}
