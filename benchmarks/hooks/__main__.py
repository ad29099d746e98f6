"""Measure the time that an empty post hook adds to a call, compared with wrapt and torch's own forward hook."""

import importlib.metadata
import os
import platform
import time
import timeit
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import wrapt

from frontend_hooks import register_forward_hook, setup_post_hook_on_method

ROUNDS = 200
CALLS = 2000
NOISE = 1.05
"""The allowance for timing noise: two timings of the same work may differ by this factor."""


def empty_hook(obj: object, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
    pass


def empty_torch_hook(module: object, args: tuple[Any, ...], result: Any) -> None:
    pass


def wrapt_wrapper(wrapped: Callable[..., Any], obj: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    result = wrapped(*args, **kwargs)
    empty_hook(obj, args, kwargs, result)
    return result


def new_plain_class() -> type:
    class Plain:
        def run(self, x: int, y: int = 0) -> int:
            return x

    return Plain


def new_module_class() -> type[torch.nn.Module]:
    class Identity(torch.nn.Module):
        def forward(self, x: int) -> int:
            return x

    return Identity


@dataclass(frozen=True)
class Case:
    call: str
    variant: str
    obj: object


def cases() -> list[Case]:
    plain_class, module_class = new_plain_class(), new_module_class()
    ours, theirs = plain_class(), new_plain_class()()
    setup_post_hook_on_method(ours, "run", empty_hook)
    wrapt.wrap_function_wrapper(theirs, "run", wrapt_wrapper)
    plain = {"unhooked": new_plain_class()(), "sibling": plain_class(), "hooked": ours, "wrapt": theirs}

    on_call, on_forward, with_torch_hook = module_class(), module_class(), new_module_class()()
    register_forward_hook(on_call, empty_hook)
    setup_post_hook_on_method(on_forward, "forward", empty_hook)
    with_torch_hook.register_forward_hook(empty_torch_hook)
    modules = {
        "unhooked": new_module_class()(),
        "sibling": module_class(),
        "hooked": on_call,
        "hooked on forward": on_forward,
        "torch's hook": with_torch_hook,
    }
    calls = {"obj.run(1)": plain, "obj.run(1, 2)": plain, "obj.run(x=1)": plain, "module(1)": modules}
    return [Case(call, variant, obj) for call, objects in calls.items() for variant, obj in objects.items()]


def measure(cases: list[Case]) -> dict[str, dict[str, float]]:
    """Return the best time per call of each case, in ns. The cases alternate, so that load affects all alike."""
    clock = time.perf_counter if os.name == "nt" else time.process_time  # `process_time` is too coarse on Windows
    timers = [timeit.Timer(case.call, timer=clock, globals={"obj": case.obj, "module": case.obj}) for case in cases]
    rounds = [[timer.timeit(CALLS) for timer in timers] for _ in range(ROUNDS)]
    times: dict[str, dict[str, float]] = {}
    for case, samples in zip(cases, zip(*rounds, strict=True), strict=True):
        times.setdefault(case.call, {})[case.variant] = min(samples) / CALLS * 1e9
    return times


def targets(times: dict[str, dict[str, float]]) -> list[tuple[str, float, float]]:
    """Return the description, the measured ratio and the highest allowed ratio of each speed target."""
    module = times["module(1)"]
    found = [
        (f"`{call}`: sibling against unhooked", times[call]["sibling"] / times[call]["unhooked"], NOISE)
        for call in ("obj.run(1)", "module(1)")
    ]
    for variant, method in (("hooked", "__call__"), ("hooked on forward", "forward")):
        ratio = (module[variant] - module["unhooked"]) / (module["torch's hook"] - module["unhooked"])
        found.append((f"`module(1)`: time added on `{method}`, against torch's hook", ratio, 0.5))
    for call, row in times.items():
        if "wrapt" in row:
            found.append((f"`{call}`: hooked against wrapt", row["hooked"] / row["wrapt"], NOISE))
    return found


def main() -> None:
    times = measure(cases())
    print(
        f"{platform.system()} {platform.machine()}, {os.cpu_count()} CPUs, Python {platform.python_version()}, "
        f"torch {torch.__version__}, wrapt {importlib.metadata.version('wrapt')}. "
        f"Best of {ROUNDS} rounds of {CALLS} calls.\n"
    )
    variants = list(dict.fromkeys(variant for row in times.values() for variant in row))
    print(f"| ns per call | {' | '.join(variants)} |\n|---|{'--:|' * len(variants)}")
    for call, row in times.items():
        print(f"| `{call}` | {' | '.join(f'{row[v]:.0f}' if v in row else '' for v in variants)} |")
    print("\n| Target | Ratio | Limit | |\n|---|--:|--:|---|")
    for wording, ratio, limit in targets(times):
        print(f"| {wording} | {ratio:.2f} | {limit:.2f} | {'met' if ratio <= limit else 'missed'} |")


if __name__ == "__main__":
    main()
