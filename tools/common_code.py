"""The build step that copies common/ into each package that has a ``_common`` folder.

Our packages are not published on an index, so they cannot get the shared code as a dependency. Their setup.py runs this
file by path inside an isolated build, so it imports only the standard library. Run it by hand to refresh the copies,
which mypy reads.
"""

from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def place(package: Path) -> None:
    """Make the ``_common`` folder of `package` a copy of common/, but keep the folder's own ``__init__.py``."""
    originals = {path.name: path.read_bytes() for path in (ROOT / "common").glob("*.py") if path.name != "__init__.py"}
    for init in package.glob("src/*/_common/__init__.py"):
        if not originals:
            raise SystemExit(f"error: {package.name} needs {ROOT / 'common'}. Build it in the whole repository.")
        for copy in init.parent.glob("*.py"):
            if copy != init and copy.name not in originals:
                copy.unlink()
        for name, content in originals.items():
            copy = init.with_name(name)
            # Do not rewrite an unchanged copy, because a new modification time would invalidate uv's cache.
            if not copy.is_file() or copy.read_bytes() != content:
                copy.write_bytes(content)


if __name__ == "__main__":
    for folder in (ROOT / "packages").iterdir():
        place(folder)
