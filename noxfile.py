"""The nox sessions. Each is a thin entry point, and the work is done in tools/ and in the packages."""

import json
import os
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import nox

# nox loads this file by its path, and has no setting that makes common/ and tools/ importable. They cannot be installed
# beforehand either: they define the list of sessions, and users install nothing but nox.
sys.path.insert(0, str(Path(__file__).resolve().parent))

from common.releases import NIGHTLY_INDEX
from tools import github, suite
from tools.errors import ToolError
from tools.matrix import read_matrix
from tools.workspace import ROOT, Package, find_packages

nox.needs_version = ">=2025.10.14"
# `packaging` is last because it keeps every core busy until it ends, whereas the last step of `tests` uses one core.
nox.options.sessions = ["lint", "docs", "tests", "packaging"]
nox.options.error_on_missing_interpreters = True
nox.options.download_python = "never"

# Our packages are built into this folder once for all sessions of a nox run. The folder is removed when nox ends.
WHEELS = tempfile.TemporaryDirectory(prefix="wheels-")
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
try:
    MATRIX, PACKAGES = read_matrix(), find_packages()
    NEWEST = MATRIX.minors_for(PYTHON)[-1]
except ToolError as error:
    sys.exit(f"error: {error}")


def uv(session: nox.Session, *arguments: str) -> None:
    """Run uv with `arguments` as an installation step. First install uv into the session's environment if needed."""
    if shutil.which("uv", path=session.bin) is None:
        session.install(*suite.requirements("uv"))
    session.run_install("python", "-m", "uv", *arguments, silent=True)


def install(session: nox.Session, *arguments: str) -> None:
    """Install with uv, which links torch's gigabytes from its cache instead of copying them."""
    uv(session, "pip", "install", "--python", session.virtualenv.location, *arguments)


def built_packages(session: nox.Session, packages: Sequence[Package] = PACKAGES) -> list[str]:
    """Return the uv arguments that install `packages` from wheels.

    A wheel comes from the folder in $WHEELS_DIR if it is there. Otherwise it is built, once for each nox run.
    """
    given = os.environ.get("WHEELS_DIR")
    if given and not any(Path(given).glob("*.whl")):
        session.error(f"WHEELS_DIR is {given}, which holds no wheels. Did `nox -s release` find a changed package?")
    arguments = []
    for package in packages:
        wheel = suite.wheel_of(package, Path(given)) if given else None
        if wheel is None and suite.wheel_of(package, Path(WHEELS.name)) is None:
            uv(
                session,
                "build",
                "--wheel",
                "--python",
                session.virtualenv.location,
                "-o",
                WHEELS.name,
                str(package.path),
            )
        # Uncommitted edits change the code but not the version, so force uv to reinstall the package.
        arguments += [f"--reinstall-package={package.name}", str(wheel or suite.wheel_of(package, Path(WHEELS.name)))]
    return arguments


def install_without_torch(session: nox.Session, *arguments: str) -> None:
    """Install the packages that do not require torch."""
    install(session, *built_packages(session, [each for each in PACKAGES if not each.needs_torch]), *arguments)


def run_suite(session: nox.Session, torch: str, requirements: Sequence[str] = ()) -> None:
    install(session, *requirements, *suite.requirements("tests"), *built_packages(session))
    session.run("python", "-m", "tools.suite", torch, env=suite.VARIABLES)
    session.run("python", *suite.pytest_arguments(session.posargs), env=suite.VARIABLES)


@nox.session
def tests(session: nox.Session) -> None:
    """Run the suite on this Python and its newest torch."""
    run_suite(session, NEWEST.version, NEWEST.requirements)
    if not session.posargs and sys.platform == "linux":
        # The simulated accelerator (tests/stand_in_device) changes torch for the whole process, so its tests run in a
        # separate pytest process.
        session.run(
            "python",
            *suite.pytest_arguments(["--torch-device=standin", "-m", "on_device", "--numprocesses=0"]),
            env=suite.VARIABLES,
        )


# Define a separate session for each Python. nox accepts the name `tests-3.11(torch='2.4')` only if torch is the
# session's only parameter.
for python in MATRIX.pythons:

    @nox.session(name=f"tests-{python}", python=python, tags=["matrix"])
    @nox.parametrize("torch", [minor.version for minor in MATRIX.minors_for(python)])
    def pair(session: nox.Session, torch: str) -> None:
        """Run the suite on one Python and torch."""
        run_suite(session, torch, MATRIX.minors[torch].requirements)


@nox.session
def nightly(session: nox.Session) -> None:
    """Run the suite on torch's nightly build."""
    # With UV_TORCH_BACKEND set, uv would take torch from a stable index instead of the nightly index.
    session.env["UV_TORCH_BACKEND"] = None
    install(session, "--upgrade", "--prerelease=allow", "--default-index", NIGHTLY_INDEX, "torch")
    run_suite(session, "nightly")


@nox.session
def ops(session: nox.Session) -> None:
    """Compare every torch op and module with and without a checkpoint scope. See `-- --help`."""
    install(session, *NEWEST.requirements, *suite.requirements("ops"), *built_packages(session))
    session.run("python", "-m", "tests.checkpoint_scope.op_sweep", *session.posargs, env=suite.VARIABLES)


@nox.session
def packaging(session: nox.Session) -> None:
    """Run the tests that do not depend on the torch version: builds, releases and the torch-compat command."""
    install_without_torch(session, *suite.requirements("packaging"))
    session.run("python", *suite.packaging_arguments(session.posargs), env=suite.VARIABLES)


@nox.session
def lint(session: nox.Session) -> None:
    """Check style, types, workflows and version gates."""
    install(session, *NEWEST.requirements, *suite.requirements("lint"), *built_packages(session))
    # ruff and mypy need the packages' copies of common/. A fresh checkout has none, so create them.
    session.run("python", "tools/common_code.py")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("mypy", *(str(package.source) for package in PACKAGES), "common", "tools", "benchmarks", "noxfile.py")
    # These files imitate a user's code, to check what the published type annotations accept and reject.
    session.run("mypy", *map(str, ROOT.glob("tests/*/typing_api.py")))
    session.run("python", "-m", "tools.interface", "--check")
    session.run("python", "-m", "tools.actionlint")
    session.run("zizmor", "--offline", "--quiet", ".github")
    ignored = [f"--ignore={folder}" for folder in suite.TORCH_FREE_TESTS]
    gates = ["gates", "--supported", MATRIX.specifier, "--source", "packages", "--", *ignored]
    session.run("torch-compat", *gates, env=suite.VARIABLES)
    session.run("torch-api", "check", "--torch", MATRIX.specifier, "common", "packages", "tests", "tools")


@nox.session
def interface(session: nox.Session) -> None:
    """Add new commands, options, markers, fixtures and sessions to the snapshots in interface/."""
    install_without_torch(session, *suite.requirements("release"))
    # For the packages that require torch, only the metadata is read. So install them without torch.
    install(session, "--no-deps", *built_packages(session, [each for each in PACKAGES if each.needs_torch]))
    session.run("python", "-m", "tools.interface", *session.posargs)


@nox.session
def docs(session: nox.Session) -> None:
    """Build the manual into site/. A broken link is an error."""
    install(session, *suite.requirements("docs"))
    session.run("zensical", *(session.posargs or ["build", "--strict", "--clean"]))


@nox.session
def release(session: nox.Session) -> None:
    """Build and check into dist/; publish with `-- --upload`. See `-- --help`."""
    install(session, *suite.requirements("release"))
    install(session, "--no-deps", "--no-build-isolation", "--editable", "packages/sure-release")
    # nox prints a command's arguments, and a repository URL may contain a password. So pass the arguments in an
    # environment variable.
    call = "main(json.loads(os.environ.pop('RELEASE_ARGUMENTS')), prog='nox -s release --')"
    code = f"import json, os, sys; from sure_release import main; sys.exit({call})"
    session.run("python", "-c", code, env={"RELEASE_ARGUMENTS": json.dumps(session.posargs)}, log=False)


@nox.session
def compat(session: nox.Session) -> None:
    """Run the suite on every torch minor and write docs/compatibility.md. See `-- --help`."""
    install_without_torch(session)
    minors = [minor.version for minor in MATRIX.minors_for(PYTHON)]
    arguments = suite.compat_arguments(session.posargs, PYTHON, minors, PACKAGES)
    session.run("torch-compat", "run", *arguments, env=suite.VARIABLES)


@nox.session
def report(session: nox.Session) -> None:
    """Merge result files with `torch-compat report`."""
    install_without_torch(session)
    session.run("torch-compat", "report", *(session.posargs or ["results"]))


@nox.session(name="api-database")
def api_database(session: nox.Session) -> None:
    """Fail if torch-api's database lacks the newest torch minor, or record minors into it: `-- 2.17`."""
    install_without_torch(session)
    session.run("python", "-m", "tools.api_database", *session.posargs)


@nox.session(name="wheel-table")
def wheel_table(session: nox.Session) -> None:
    """Rewrite common/wheels.py, the table of which Python and platform each torch has a wheel for."""
    install(session, "packaging")
    session.run("python", "-m", "tools.wheel_table", *session.posargs)


@nox.session
def bench(session: nox.Session) -> None:
    """Run every benchmark, or one: `-- NAME [OPTION...]`."""
    known = sorted(main.parent.name for main in ROOT.glob("benchmarks/*/__main__.py"))
    if session.posargs and session.posargs[0] not in known:
        session.error(f"There is no benchmark {session.posargs[0]!r}. Name one of {', '.join(known)}.")
    torch = f"torch=={os.environ.get('BENCH_TORCH', NEWEST.version)}.*"
    for name in session.posargs[:1] or known:
        install(session, torch, "setuptools", "-r", f"benchmarks/{name}/requirements.txt", *built_packages(session))
        session.run("python", "-m", f"benchmarks.{name}", *session.posargs[1:], env=suite.VARIABLES)


@nox.session
def demo(session: nox.Session) -> None:
    """Train a small model with and without checkpoint-scope."""
    install(session, *NEWEST.requirements, "numpy", *built_packages(session))
    session.run("python", "-m", "benchmarks.demo", *session.posargs)


@nox.session(name="github-matrix", python=False)
def github_matrix(session: nox.Session) -> None:
    """Print the job matrices for the GitHub workflows."""
    print(github.step_outputs(MATRIX), end="")


@nox.session(name="github-verdict", python=False)
def github_verdict(session: nox.Session) -> None:
    """Fail unless the GitHub jobs whose results are in $NEEDS passed."""
    try:
        github.require_success(json.loads(os.environ.get("NEEDS", "{}")))
    except ToolError as error:
        session.error(str(error))
