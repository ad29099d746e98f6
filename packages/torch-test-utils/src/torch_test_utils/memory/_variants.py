"""`assert_same_with_less_memory`: checks that two versions of a step agree, and that the second needs less memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple

from ._errors import MeasurementError, MemoryCheckError, require_torch
from ._format import format_allocations
from ._measure import MemoryMeasurement, checked_devices, measure_memory
from ._sizes import format_exact
from ._user_code import UserCode

if TYPE_CHECKING:
    import torch

    from ._step_state import Params, StepState


class _Run(NamedTuple):
    measurement: MemoryMeasurement
    # The outputs, gradients, parameters and buffers to compare, keyed by their names in messages.
    values: dict[str, object]
    random_state: dict[str, object]


def assert_same_with_less_memory(
    a: Callable[[], object],
    b: Callable[[], object],
    *,
    params: Params,
    fraction: float = 1.0,
    params_b: Params | None = None,
    generators: Iterable[torch.Generator] = (),
    rtol: float = 0.0,
    atol: float = 0.0,
    warmup: int = 1,
    device: str | torch.device | None = None,
    user_code: UserCode = None,
) -> tuple[MemoryMeasurement, MemoryMeasurement]:
    """Check that `b` gives the same outputs, gradients and RNG state as `a`, with a lower peak of memory.

    Every run starts from the same parameters, buffers and RNG state, and with no gradients. The original state is
    restored afterwards.

    Args:
        a, b: Functions that run forward and backward. Each returns its outputs: tensors and plain values, which may be
            nested in containers.
        params: The modules and leaf tensors whose gradients and values to compare. Pass `()` if there is no backward.
        fraction: The peak of `b` must be below this fraction of the peak of `a`.
        params_b: The counterparts of `params`, in the same order, if `b` has its own.
        generators: Generators to reset and compare, besides the global ones of torch, numpy and `random`.
        rtol, atol: Tolerances for values. By default the values must be equal. NaN equals NaN.
        warmup: The number of unmeasured runs of each function, so that one-time caches count against neither.
        device: The device on which to compare peaks. The default is the one on which `a` has its highest peak.
        user_code: As for `measure_memory`.

    Returns:
        The measurements of `a` and `b`.

    Raises:
        MemoryCheckError: The variants disagree, or `b` needs too much memory.
        MeasurementError: `a` allocated nothing, or gave nothing to compare.
    """
    __tracebackhide__ = True
    require_torch()
    from ._step_state import StepState, differences

    # Allow a fraction such as 1.1, which limits an overhead to 10%. Reject one such as 70: it must have been meant as a
    # percentage, and would make the check pass for almost any b.
    if isinstance(fraction, bool) or not isinstance(fraction, int | float) or not 0 < fraction <= 2:
        raise ValueError(f"fraction={fraction!r} must be a share of the peak of a, such as 0.7 for 70%, and at most 2.")
    if warmup < 0:
        raise ValueError(f"warmup={warmup!r} must be 0 or more.")
    state = StepState(params, params_b, generators)
    run_a = _run(a, state, 0, warmup, device, user_code)
    _require_something_to_compare(run_a, state)
    run_b = _run(b, state, 1, warmup, device, user_code)

    problems = differences(run_a.values, run_b.values, rtol=rtol, atol=atol)
    problems += [
        f"the RNG state of {name} differs: the variants drew different amounts of random numbers"
        for name, value in run_a.random_state.items()
        if run_b.random_state.get(name) != value
    ]
    problems += _peak_problems(run_a.measurement, run_b.measurement, fraction)
    if problems:
        raise MemoryCheckError("\n".join(problems))
    return run_a.measurement, run_b.measurement


def _run(
    step: Callable[[], object],
    state: StepState,
    variant: int,
    warmup: int,
    device: str | torch.device | None,
    user_code: UserCode,
) -> _Run:
    for _ in range(warmup):
        with state.fresh():
            step()
    with state.fresh():
        with measure_memory(device=device, user_code=user_code) as measurement:
            output = step()
        checked_devices(measurement)
        return _Run(measurement, state.values(variant, output), state.random_state())


def _require_something_to_compare(run: _Run, state: StepState) -> None:
    gradients = [value for name, value in run.values.items() if name.startswith("gradient")]
    if state.has_params and all(gradient is None for gradient in gradients):
        raise MeasurementError(
            "variant a left no gradient on params. The step must call backward() and not clear the gradients. "
            "For a step without backward, pass params=()."
        )
    if all(value is None for value in run.values.values()):
        raise MeasurementError("variant a returned nothing and params is empty, so there is nothing to compare.")
    if run.measurement.peak == 0:
        raise MeasurementError("variant a allocated nothing, so there is no peak for b to stay below.")


def _peak_problems(a: MemoryMeasurement, b: MemoryMeasurement, fraction: float) -> list[str]:
    usage_a = max(a.devices.values(), key=lambda usage: usage.peak)
    usage_b = b.on(usage_a.device)
    if usage_b.peak < fraction * usage_a.peak:
        return []
    return [
        f"peak on {usage_a.device}: b must stay below {fraction:.1%} of a, but needs "
        f"{usage_b.peak / usage_a.peak:.1%}: {format_exact(usage_b.peak)} against {format_exact(usage_a.peak)}",
        f"Alive at the peak of b:\n{format_allocations(usage_b.alive_at_peak)}",
        f"Alive at the peak of a:\n{format_allocations(usage_a.alive_at_peak)}",
    ]
