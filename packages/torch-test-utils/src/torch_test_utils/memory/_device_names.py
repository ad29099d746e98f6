"""The `device` argument of the memory checks, and the devices that it selects."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from ._errors import MeasurementError

if TYPE_CHECKING:
    import torch


def device_name(device: str | torch.device) -> str:
    """Spell a device as the profile's events do: "cpu", "cuda:0", or "cuda" for every GPU."""
    import torch

    try:
        parsed = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"device={device!r} is not a torch device such as 'cpu' or 'cuda:0'.") from error
    return "cpu" if parsed.type == "cpu" else str(parsed)


def selects(wanted: str | None, name: str) -> bool:
    """Whether the argument `wanted` covers the device `name`. None covers every device."""
    return wanted in (None, name, name.partition(":")[0])


def refuse_unseen(unseen: Mapping[str, str], wanted: str | None) -> None:
    """Raise if `wanted` covers a device that the profiler did not see in full. `unseen` has the reason for each."""
    for name, reason in unseen.items():
        if selects(wanted, name):
            raise MeasurementError(reason)
