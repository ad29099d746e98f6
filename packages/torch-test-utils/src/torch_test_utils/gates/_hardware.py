"""Asks torch which GPUs it can use."""

from __future__ import annotations

from .._common.gate import DEVICES
from .._core.build import installed_build


def gpu_count() -> int:
    """Count the CUDA or ROCm devices that torch can use."""
    if installed_build() is None:
        return 0
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def working_gpu(device: str) -> str:
    """Run a kernel on a GPU of the type ``device``, and return the GPU's name.

    If that fails, raise an error that says why.
    """
    build = installed_build()
    if build is None:
        raise RuntimeError("torch is not installed")
    if device == "cuda" and gpu_count() == 0:
        if build.cuda or build.hip:
            raise RuntimeError(f"torch {build} sees no GPU; check the driver and CUDA_VISIBLE_DEVICES")
        raise RuntimeError(f"torch {build} was built without CUDA")
    import torch

    if device not in DEVICES:
        try:
            torch.device(device)
        except RuntimeError:
            raise RuntimeError(
                f"torch knows no device {device!r}. Choose from {', '.join(DEVICES)}, or import the package of an "
                "out-of-tree backend in conftest.py or with -p"
            ) from None
    # Really run a kernel, because torch reports a GPU as available even if this build has no kernels for it.
    torch.ones(1, device=device).sum().item()
    get_name = getattr(getattr(torch, device, None), "get_device_name", None)
    return str(get_name()) if get_name else device
