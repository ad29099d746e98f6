"""Small real libraries and wheels. They link to empty stand-ins for torch's libraries, so no torch is needed."""

import shutil
import subprocess
import zipfile

import pytest

from common.releases import LINUX, MINORS, platform_name
from common.versions import dotted

needs_gcc = pytest.mark.skipif(platform_name() != LINUX or not shutil.which("gcc"), reason="needs gcc on x86-64 Linux")

ALL = list(map(dotted, MINORS))

ALWAYS = "_ZN3c1015GetCPUAllocatorEv"
OLD_ABI = "_ZNK3c106Device3strEv"  # c10::Device::str(), up to 2.6
NEW_ABI = "_ZNK3c106Device3strB5cxx11Ev"  # the same from 2.7 on
NEVER = "_ZN2at7no_suchEv"
STABLE = "aoti_torch_call_dispatcher"  # from 2.7 on
IN_LIBTORCH_PYTHON = "THPVariableClass"


def between(first, last=ALL[-1]):
    return ALL[ALL.index(first) : ALL.index(last) + 1]


def compile_library(path, uses=(), links=("libc10.so", "libtorch_cpu.so"), defines=(), weak=(), flags=()):
    """`links` has the paths of real libraries, and names for which a stand-in is made."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = [".data", *(f".weak {name}" for name in weak), *(f".quad {name}" for name in (*uses, *weak))]
    lines += [f".globl {name}\n{name}: .quad 0" for name in defines]
    lines += ['.section .note.GNU-stack,"",@progbits', ""]
    linked = [
        compile_library(path.parent / "stand-ins" / each, links=()) if isinstance(each, str) else each for each in links
    ]
    command = ["gcc", "-shared", "-nostdlib", "-o", path, f"-Wl,-soname,{path.name},--no-as-needed", *flags, *linked]
    subprocess.run([*command, "-x", "assembler", "-"], input="\n".join(lines), text=True, check=True)
    return path


def write_wheel(folder, files=(), requires=("torch",), tag="cp311-cp311-linux_x86_64"):
    """`files` has libraries, which go into the package, or maps names to bytes."""
    contents = files if isinstance(files, dict) else {f"demo/{each.name}": each.read_bytes() for each in files}
    metadata = ["Metadata-Version: 2.1", "Name: demo", "Version: 1.0", *(f"Requires-Dist: {r}" for r in requires)]
    with zipfile.ZipFile(path := folder / f"demo-1.0-{tag}.whl", "w", zipfile.ZIP_DEFLATED) as wheel:
        wheel.writestr("demo-1.0.dist-info/METADATA", "\n".join(metadata))
        wheel.writestr("demo-1.0.dist-info/WHEEL", f"Wheel-Version: 1.0\nTag: {tag}\n")
        for name, content in contents.items():
            wheel.writestr(name, content)
    return path
