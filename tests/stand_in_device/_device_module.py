"""The module `torch.standin`, which offers the same basic functions as `torch.cuda`."""

import contextlib

import torch
from torch.accelerator import (  # noqa: F401
    current_stream,
    empty_cache,
    max_memory_allocated,
    max_memory_reserved,
    memory_allocated,
    memory_reserved,
    memory_stats,
    reset_accumulated_memory_stats,
    reset_peak_memory_stats,
    synchronize,
)

default_generators = []
"""The default generator of each device. `__init__.py` fills this list after it registers the device."""

_initialized = True
"""torch's checkpoint restores the device's generator only if this is set."""


def is_available():
    return True


def is_initialized():
    return True


def _is_in_bad_fork():
    return False


def device_count():
    return 1


def current_device():
    return 0


def set_device(device):
    """Do nothing, because there is only one device."""


def device(device):
    return contextlib.nullcontext()


def get_device_name(device=None):
    return "a stand-in on the CPU"


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


def manual_seed(seed):
    default_generators[0].manual_seed(seed)


manual_seed_all = manual_seed


def get_rng_state(device=None):
    return default_generators[0].get_state()


def set_rng_state(new_state, device=None):
    default_generators[0].set_state(new_state)
