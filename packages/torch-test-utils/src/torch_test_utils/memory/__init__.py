"""Assertions on the memory that torch allocates. They count exact bytes, show the source lines, and need no GPU."""

from ._baselines import MemoryBaseline
from ._budget import memory_budget
from ._errors import MeasurementError, MemoryCheckError
from ._events import Location
from ._growth import assert_no_growth
from ._measure import MemoryMeasurement, measure_memory
from ._report import report_profile
from ._usage import Allocation, DeviceUsage
from ._variants import assert_same_with_less_memory

__all__ = [
    "Allocation",
    "DeviceUsage",
    "Location",
    "MeasurementError",
    "MemoryBaseline",
    "MemoryCheckError",
    "MemoryMeasurement",
    "assert_no_growth",
    "assert_same_with_less_memory",
    "measure_memory",
    "memory_budget",
    "report_profile",
]
