"""The build step that copies common/ into each package that has a ``_common`` folder.

The packages are on no index, so none can depend on a shared distribution. Their setup.py runs this file by path inside
an isolated build, so it imports only the standard library. Run it by hand to refresh the copies, which mypy reads.
"""

from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def place(package: Path) -> None:
    """Make the copies in `package` equal to common/. Each package keeps its own ``__init__.py`` there."""
    originals = {path.name: path.read_bytes() for path in (ROOT / "common").glob("*.py") if path.name != "__init__.py"}
    for init in package.glob("src/*/_common/__init__.py"):
        if not originals:
            raise SystemExit(f"error: {package.name} needs {ROOT / 'common'}. Build it in the whole repository.")
        for copy in init.parent.glob("*.py"):
            if copy != init and copy.name not in originals:
                copy.unlink()
        for name, content in originals.items():
            copy = init.with_name(name)
            # uv's cache watches modification times, so an unchanged copy is left alone.
            if not copy.is_file() or copy.read_bytes() != content:
                copy.write_bytes(content)


if __name__ == "__main__":
    for folder in (ROOT / "packages").iterdir():
        place(folder)
