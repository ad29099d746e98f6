"""Patterns that tell from a library's or symbol's name whether it belongs to torch, a runtime or a third party.

The patterns for C++ symbols match mangled names.
"""

import re

# The prefix of a mangled C++ name: an optional marker for a vtable, thunk or local variable, and a method's qualifiers.
_CXX = r"_Z(?:T[VTISCHW]|T[hv][n\d_]+_|G[VR]|GTt)?Z?(?:N[VK]*[RO]?)?"

TORCH_LIBRARY = re.compile(r"lib(?:(?:torch|c10|caffe2)(?:[-_][-\w]+)?|shm|nvfuser_codegen)\.so")
CUDA_LIBRARY = re.compile(r"lib(?:cu(?:da|blas|dnn|fft|file|pti|rand|solver|sparse)|nv(?:rtc|Tools|Jit|shmem)|nccl)")
RUNTIME_LIBRARY = re.compile(
    r"(?:ld-linux-x86-64|lib(?:c|m|mvec|dl|rt|util|pthread|gcc_s|stdc\+\+|gomp|python[\d.]+t?))\.so"
)
RENAMED_LIBRARY = re.compile(r".+-[0-9a-f]{8}\.so")
"""Matches a library that was bundled into one wheel and given a hash in its name. No system provides it."""

STABLE_SYMBOL = re.compile(r"(?:aoti_)?torch_")
TORCH_SYMBOL = re.compile(
    rf"aoti_torch_|THP|{_CXX}(?:8pybind116detail11type_casterIN)?(?:2at|3c10|4c10d|5torch|6caffe2|\d+THP)"
)
RUNTIME_SYMBOL = re.compile(
    rf"{_CXX}(?:S[tabsiod]|\d+__gnu_|10__cxxabiv1)|_Z(?:n[wa]|d[la])|_ZT[IS]P?K?[a-zD]"
    r"|__cxa_|__gxx_|_Unwind_|GOMP_|omp_|_?Py|(?:_init|_fini|_end|_edata|__bss_start)$"
    r"|(?:cu(?:da|blas|dnn|fft|pti|rand|solver|sparse)?|__cuda|nccl|nvrtc|nvtx)[A-Z]"
)
"""Matches the symbols of the C++ runtime, OpenMP, CUDA, Python and the linker.

Some torch releases export these by accident.
"""
CXX11_STRING = re.compile(r"St7__cxx11|B5cxx11")
"""Matches a symbol that has the C++11 ABI's `std::string` in its signature."""
