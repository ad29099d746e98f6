"""Records torch minors into the database of torch-api-check. Given none, it fails if the newest minor is not there."""

import argparse
import re
import sys

from packaging.version import Version

from common.releases import MINORS, constraints_for, pin_of
from common.versions import dotted
from tools.api_symbols import EXPORTS, add_symbols
from tools.commands import run
from tools.environments import install, temporary_python
from tools.errors import ToolError
from tools.workspace import ROOT
from torch_api_check import CheckError, record_into

DATABASE = ROOT / "packages/torch-api-check/src/torch_api_check/_data/torch-api.zip"


def newest_minor() -> str:
    """Return the newest torch minor on the package index, for any platform and for this Python or a later one."""
    command = [sys.executable, "-m", "uv", "pip", "compile", "--quiet", "--universal", "--no-deps", "--refresh", "-"]
    pins = run(command, stdin="torch", failure="Asking the package index for torch's releases failed.")
    minors: list[str] = re.findall(r"^torch==(\d+\.\d+)", pins, re.MULTILINE)
    return max(minors, key=Version)


def require_newest() -> None:
    newest = newest_minor()
    if newest not in map(dotted, MINORS):
        raise ToolError(f"The database lacks torch {newest}. Add it with `nox -s api-database -- {newest}`.")
    print(f"The database has torch {newest}, the newest minor.")


def companions(minor: str) -> list[str]:
    """Return requirements for the newest torchvision and torchaudio that suit torch `minor`.

    The latest releases of both no longer pin torch, so without an upper bound they would be installed with any torch.
    """
    major, number = map(int, minor.split("."))
    if major == 1:
        return [f"torchvision<0.{number + 2}", f"torchaudio<0.{number + 1}"]
    # torchaudio 2.11.1 allows torch 2.11, but its library needs symbols that came in 2.13.
    audio = "2.11.1" if number in (11, 12) else f"2.{number + 1}"
    return [f"torchvision<0.{number + 16}", f"torchaudio<{audio}"]


def add(minor: str) -> None:
    with temporary_python() as python:
        # Some of torch's modules import numpy, packaging and setuptools, although torch may not require them.
        install(python, pin_of(minor), "numpy", "packaging", "setuptools", *constraints_for(minor), *companions(minor))
        # Fail here if either library does not import, since `record_into` would silently leave it out.
        failure = f"torchvision or torchaudio does not work with torch {minor}. Change the limits in `companions`."
        run([python, "-c", "import torchvision, torchaudio"], failure=failure)
        version = record_into(DATABASE, str(python), as_minor=True)
    add_symbols(minor)
    written = " and ".join(str(path.relative_to(ROOT)) for path in (DATABASE, EXPORTS))
    print(f"Recorded torch {version}. Run `nox -s wheel-table`, and commit its table, {written}.")


def minor(text: str) -> str:
    if not re.fullmatch(r"\d+\.\d+", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a minor. Write two numbers, such as 2.17.")
    return text


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="nox -s api-database --", description=__doc__)
    parser.add_argument("minors", nargs="*", type=minor, metavar="MINOR", help="such as 2.17")
    minors = parser.parse_args().minors
    try:
        for each in minors:
            add(each)
        if not minors:
            require_newest()
    except (ToolError, CheckError) as error:
        sys.exit(f"error: {error}")
