"""Compiles the device for the installed torch, once for each version of torch and of the sources."""

import fcntl
import hashlib
import os
import subprocess
from pathlib import Path

import torch

SOURCES = Path(__file__).parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "torch-stand-in-device")


def built_library():
    """Return the path of the device's shared library. Compile the library first if it is not cached."""
    if torch.__version__ < (2, 13):
        raise RuntimeError(f"the stand-in device needs torch 2.13 or later, and this is {torch.__version__}")
    sources = b"".join(path.read_bytes() for path in sorted([*SOURCES.glob("*.h"), *SOURCES.glob("*.cpp")]))
    library = CACHE / f"{torch.__version__}-{hashlib.sha256(sources).hexdigest()[:16]}.so"
    CACHE.mkdir(parents=True, exist_ok=True)
    with library.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # pytest-xdist's workers all get here at once
        if not library.exists():
            unfinished = library.with_suffix(".part")
            _compile(unfinished)
            unfinished.rename(library)
    return library


def _compile(output):
    root = Path(torch.__file__).parent
    command = [os.environ.get("CXX", "g++"), "-std=c++20", "-O0", "-shared", "-fPIC", "-fvisibility-inlines-hidden"]
    command += ["-isystem", root / "include", SOURCES / "device.cpp", "-o", output]
    subprocess.run([*command, "-L", root / "lib", "-ltorch_cpu", "-lc10"], check=True)
