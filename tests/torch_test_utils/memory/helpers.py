import inspect

import torch

MINOR = ".".join(torch.__version__.split(".")[:2])
UPDATE = "--torch-memory-update"
N = 1024
T = 4 * N  # the bytes of one float32 tensor of N elements, a multiple of every allocator's block size


def tensor(count=1, **options):
    """Return a tensor of `count * T` bytes, without allocating any temporaries."""
    return torch.empty(count * N, **options)


def figures(peak, retained=0):
    return {"peak": peak, "retained": retained}


def document(baselines):
    return {"format": 1, "baselines": baselines}


def next_line():
    """Return the number of the line after the caller's line."""
    return inspect.currentframe().f_back.f_lineno + 1


def profile(**flags):
    """Return a profiler set up for `report_profile`. Unlike torch.profiler.profile, it does not import the compiler."""
    flags = {"profile_memory": True, "with_stack": True, "record_shapes": True} | flags
    return torch.autograd.profiler.profile(use_kineto=True, **flags)
