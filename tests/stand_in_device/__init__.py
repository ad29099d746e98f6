"""A simulated accelerator that needs no GPU. Importing this package adds the device "standin" to torch.

The device computes with the CPU's kernels, and imitates CUDA in other respects: backward runs on a separate thread, the
allocator caches blocks, random ops have their own generator, and autocast has its own rules. It cannot reproduce
behaviour that depends on real GPU kernels or on asynchronous execution.

Import this package before the process's first backward pass, because torch starts the backward threads of all devices
only then. Tests get the package from the fixture `stand_in`.
"""

import atexit
import contextlib
import ctypes

import torch

from . import _device_module, _rnn_cells  # noqa: F401
from ._build import built_library

NAME = "standin"

_library = ctypes.CDLL(str(built_library()))
_library.host_waits.restype = ctypes.c_int64
_library.register_device()
torch.utils.rename_privateuse1_backend(NAME)
torch._register_device_module(NAME, _device_module)
_device_module.default_generators.append(torch.Generator(NAME))


def host_waits():
    """Return how many times so far the host would have waited for a real device.

    The host waits at each `synchronize`, each blocking copy to or from the device, and each op whose result it needs,
    such as `item`, `equal` and `nonzero`.
    """
    return _library.host_waits()


def peak_of(step):
    """Run `step`, and return the most bytes that were allocated at once beyond those allocated before."""
    before = _device_module.memory_allocated()
    _device_module.reset_peak_memory_stats()
    step()
    return _device_module.max_memory_allocated() - before


def hidden_from_profiler():
    """Imitate cudaMallocAsync: the profiler sees no allocation, and the statistics have only current and peak bytes."""
    return _switched_on("hidden_from_profiler")


def without_statistics():
    """Imitate a backend that keeps no statistics: `memory_stats` is empty."""
    return _switched_on("without_statistics")


def expandable_segments():
    """Imitate CUDA's `expandable_segments` option: each block is exactly the request, rounded up to 512 bytes."""
    return _switched_on("expandable_segments")


@contextlib.contextmanager
def _switched_on(name):
    switch = ctypes.c_bool.in_dll(_library, name)
    before, switch.value = switch.value, True
    try:
        yield
    finally:
        switch.value = before


@atexit.register
def _let_the_backward_thread_finish():
    """Keep the process from aborting as it exits.

    `backward()` returns before the device's backward thread has released the pass's Python objects. If the interpreter
    is shutting down by then, that thread is killed inside a C++ destructor. So run one more backward pass, which the
    thread starts only after it has finished the previous one. Call the autograd engine directly, so that this extra
    pass holds no Python object.
    """
    with (
        torch.enable_grad(),
        contextlib.suppress(RuntimeError),
    ):  # torch raises in a forked process, which has no backward thread
        result = torch.zeros((), device=NAME, requires_grad=True).clone()
        torch.autograd.Variable._execution_engine.run_backward(
            (result,), (torch.ones_like(result),), False, False, (), allow_unreachable=True, accumulate_grad=True
        )
