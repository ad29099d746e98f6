"""Run actionlint: the one on PATH, or else conda-forge's build, fetched into the running environment."""

import asyncio
import shutil
import subprocess
import sys
from pathlib import Path

_PREFIX = Path(sys.prefix) / "actionlint"


async def _fetch() -> None:
    import rattler

    records = await rattler.solve(
        ["conda-forge"], ["actionlint >=1.7.12"], virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(records, _PREFIX, show_progress=False)


def _find() -> str | None:
    folders = (None, _PREFIX / "bin", _PREFIX / "Library" / "bin")
    return next(filter(None, (shutil.which("actionlint", path=folder) for folder in folders)), None)


def find_actionlint() -> str:
    """Return the path of actionlint. Fetch it from conda-forge first if it is not installed."""
    if _find() is None:
        try:
            asyncio.run(_fetch())
        except Exception as error:  # rattler's errors share no base class
            sys.exit(f"error: could not fetch actionlint from conda-forge: {error}\nInstall it and put it on PATH.")
    program = _find()
    assert program is not None
    return program


def main() -> int:
    # Pass the files by name: actionlint finds them itself only in a tree that has .git.
    return subprocess.call([find_actionlint(), *map(str, sorted(Path(".github/workflows").glob("*.yml")))])


if __name__ == "__main__":
    sys.exit(main())
