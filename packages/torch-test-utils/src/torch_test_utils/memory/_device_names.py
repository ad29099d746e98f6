"""The `device` argument of the memory checks, and the devices that it selects."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from ._errors import MeasurementError

if TYPE_CHECKING:
    import torch


def device_name(device: str | torch.device) -> str:
    """Return the name that profiler events use for ``device``, such as "cpu" or "cuda:0". Plain "cuda" means every
    GPU.
    """
    import torch

    try:
        parsed = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"device={device!r} is not a torch device such as 'cpu' or 'cuda:0'.") from error
    return "cpu" if parsed.type == "cpu" else str(parsed)


def selects(wanted: str | None, name: str) -> bool:
    """Tell whether ``wanted``, the user's ``device`` argument, includes the device ``name``.

    None includes all devices.
    """
    return wanted in (None, name, name.partition(":")[0])


def refuse_unseen(unseen: Mapping[str, str], wanted: str | None) -> None:
    """Raise `MeasurementError` if ``wanted`` includes a device on which the profiler missed allocations.

    ``unseen`` maps each such device to the error message.
    """
    for name, reason in unseen.items():
        if selects(wanted, name):
            raise MeasurementError(reason)
