"""A build backend for the projects that tests make. It runs setup.py, if there is one, in place of a compiler."""

import runpy
import sys
import zipfile
from pathlib import Path

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


def build_editable(wheel_directory, config_settings=None, metadata_directory=None):
    if Path("setup.py").exists():
        runpy.run_path("setup.py")
    return _build(wheel_directory, {"editable.pth": str(Path("src").resolve())})


def build_wheel(wheel_directory, config_settings=None, metadata_directory=None):
    return _build(wheel_directory, {path.name: path.read_bytes() for path in Path("src").glob("*.py")})


def _build(wheel_directory, files):
    project = tomllib.loads(Path("pyproject.toml").read_text(encoding="utf-8"))["project"]
    lines = ["Metadata-Version: 2.1", f"Name: {project['name']}", f"Version: {project['version']}"]
    lines += [f"Requires-Dist: {line}" for line in project.get("dependencies", [])]
    for extra, wanted in project.get("optional-dependencies", {}).items():
        lines += [f"Provides-Extra: {extra}", *(f"Requires-Dist: {line}; extra == '{extra}'" for line in wanted)]
    stem = f"{project['name']}-{project['version']}"
    with zipfile.ZipFile(Path(wheel_directory, f"{stem}-py3-none-any.whl"), "w") as wheel:
        for name, content in files.items():
            wheel.writestr(name.replace("editable", stem), content)
        wheel.writestr(f"{stem}.dist-info/METADATA", "\n".join(lines) + "\n")
        wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{stem}.dist-info/RECORD", "")
    return f"{stem}-py3-none-any.whl"
