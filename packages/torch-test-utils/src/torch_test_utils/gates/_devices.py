"""The pytest plugin that chooses the device for the tests, and skips tests whose hardware is missing.

PYTEST_DONT_REWRITE: other modules import this one before pytest loads it as a plugin. Without that keyword, pytest
would warn that it cannot rewrite the asserts here.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Generator
from typing import TYPE_CHECKING

import pytest

from .._common.gate import DEVICES
from .._common.text import counted
from .._core.build import installed_build, require_torch
from .._core.causes import first_line
from . import _hookspec
from ._hardware import gpu_count, working_gpu
from ._markers import needs_of
from ._parameters import parameters_of

if TYPE_CHECKING:
    import torch
    from _pytest.terminal import TerminalReporter  # pytest exports this class publicly only from 8.4.

GPU_NAME = pytest.StashKey[str]()
RUN_DEVICE = pytest.StashKey[str]()
_OWN_OPTION = "torch_device_option"


class _DeviceTypes(tuple[str, ...]):
    """The ``choices`` of --torch-device.

    Any lower-case name is accepted, since an out-of-tree backend may load later.
    """

    def __contains__(self, name: object) -> bool:
        return re.fullmatch(r"[a-z][a-z0-9_]*", str(name)) is not None


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(_hookspec)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("torch-test-utils").addoption(
        "--torch-device",
        choices=_DeviceTypes(DEVICES),
        default="cpu",
        metavar="TYPE",
        help=f"device of the torch_device fixture: {', '.join(DEVICES)}, or the name of an out-of-tree backend such as "
        "npu (default: cpu). With any but cpu, the run fails unless the device works. "
        "Also spelled --device, unless something else defines that.",
    )
    parser.addini(_OWN_OPTION, "the project's own option that chooses the device, such as --device")


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> Generator[None, None, None]:
    """Treat ``--device`` on the command line as ``--torch-device``, unless the project defines ``--device`` itself.

    We cannot simply register ``--device``, because that would clash with such a project's option.
    """
    positions = [index for index, word in enumerate(args) if word.partition("=")[0] == "--device"]
    # pytest does not know --device yet, so it has taken the `cuda` in `--device cuda` for a path. Remove that path, or
    # pytest would look for conftest files there.
    paths = early_config.known_args_namespace.file_or_dir
    for index in positions:
        for value in args[index + 1 : index + 2]:
            if args[index] == "--device" and value in paths:
                paths.remove(value)
    yield
    if positions:
        unknown = parser.parse_known_and_unknown_args(args)[1]
        for index in positions:
            if args[index] in unknown:
                args[index] = "--torch-device" + args[index].removeprefix("--device")


@pytest.hookimpl(tryfirst=True)
def pytest_sessionstart(session: pytest.Session) -> None:
    config = session.config
    run_device(config)  # Call this now, so that an invalid ini option is reported before any test runs.
    if (device := config.getoption("torch_device")) != "cpu":
        try:
            config.stash[GPU_NAME] = working_gpu(device)
        except Exception as error:
            reason = first_line(str(error))
            raise pytest.UsageError(
                f"the tests were asked to run on {device}, but there is no working GPU: {reason}"
            ) from error


def pytest_report_header(config: pytest.Config) -> str:
    gpu = f" ({config.stash[GPU_NAME]})" if GPU_NAME in config.stash else ""
    return f"torch: {installed_build() or 'not installed'}, device: {run_device(config)}{gpu}"


def pytest_terminal_summary(terminalreporter: TerminalReporter, config: pytest.Config) -> None:
    # Print this warning instead of calling warnings.warn, which would fail a project that turns warnings into errors.
    own = _device_names(config.getoption("--device", None))
    if own not in ("", run_device(config)) and not config.getini(_OWN_OPTION) and not _hook_answer(config, None):
        terminalreporter.line(
            f"Warning: this project's own --device is {own}, but gates and results take the device to be "
            f"{run_device(config)}. To make them follow it, set {_OWN_OPTION} = --device in the pytest configuration.",
            yellow=True,
        )


def run_device(config: pytest.Config) -> str:
    """Return the device type for this pytest session, such as "cuda".

    If the project's own device option names several devices, they are joined with commas.
    """
    if RUN_DEVICE not in config.stash:
        chosen, own = config.getoption("torch_device"), _own_option(config)
        config.stash[RUN_DEVICE] = _hook_answer(config, None) or (own if own and chosen == "cpu" else chosen)
    return config.stash[RUN_DEVICE]


def device_of(item: pytest.Item) -> str:
    if needs_of(item).gpus:
        return "cuda"
    return _hook_answer(item.config, item) or _device_parameter(item) or run_device(item.config)


def device_used(item: pytest.Item) -> str | None:
    """Return the device of the test ``item`` if it asks for one, and otherwise None.

    A test that never asks for a device is not counted as a GPU test, even with ``--torch-device=cuda``.
    """
    fixtures = getattr(item, "fixturenames", ())
    asks = needs_of(item).gpus or "torch_device" in fixtures or _hook_answer(item.config, item)
    asks = asks or _device_parameter(item) or (item.config.getini(_OWN_OPTION) and "device" in fixtures)
    return device_of(item) if asks else None


def _hook_answer(config: pytest.Config, item: pytest.Item | None) -> str:
    hooks = config.hook if item is None else item.ihook
    return _device_names(hooks.pytest_torch_device(config=config, item=item))


def _own_option(config: pytest.Config) -> str:
    option = config.getini(_OWN_OPTION).strip()
    if not option:
        return ""
    for spelling in (option, f"--{option}"):
        with contextlib.suppress(ValueError):
            return _device_names(config.getoption(spelling))
    raise pytest.UsageError(
        f"{_OWN_OPTION}: pytest has no option {option}. Name one that a conftest file defines, such as --device"
    )


def _device_parameter(item: pytest.Item) -> str:
    """Return the device named by a parameter of the test ``item``, such as ``device="cuda"``, or an empty string.

    Parameters are considered only if the project has set ``torch_device_option``.
    """
    if not item.config.getini(_OWN_OPTION):
        return ""
    names = (_device_names(value) for name, value in parameters_of(item).items() if "device" in name)
    return next((name for name in names if name in DEVICES), "")


def _device_names(value: object) -> str:
    """Convert ``value``, a device or a list of devices, to comma-separated device types.

    >>> _device_names("CUDA:0"), _device_names(["cpu", "cuda:1"]), _device_names(None)
    ('cuda', 'cpu,cuda', '')
    """
    text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value or "")
    return ",".join(dict.fromkeys(re.findall(r"[a-z]\w*", text.lower())))


def missing_hardware(item: pytest.Item) -> str | None:
    """Return the reason why the test cannot run on this machine, if there is one."""
    needs = needs_of(item)
    if needs.not_on_rocm and (build := installed_build()) and build.hip:
        return needs.not_on_rocm
    if needs.gpus and (found := gpu_count()) < needs.gpus:
        return f"needs {counted(needs.gpus, 'CUDA GPU')}, found {found}"
    return None


@pytest.fixture
def torch_device(request: pytest.FixtureRequest) -> torch.device:
    """The device chosen with --torch-device; always cuda in a test marked requires_cuda or requires_gpus."""
    try:
        require_torch("the torch_device fixture")
    except ModuleNotFoundError as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None
    import torch

    device = device_of(request.node).partition(",")[0]
    # Include the GPU's index. Tensors report cuda:0, so `tensor.device == torch_device` would be false for plain cuda.
    if device in ("cpu", "meta"):
        return torch.device(device)
    current_device = getattr(getattr(torch, device, None), "current_device", None)
    return torch.device(device, current_device() if current_device else 0)
