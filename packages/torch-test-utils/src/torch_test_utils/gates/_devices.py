"""The pytest plugin that chooses the device and skips tests whose hardware is missing.

PYTEST_DONT_REWRITE: other modules import this one before pytest loads it, which would draw a warning.
"""

from __future__ import annotations

from collections.abc import Generator
from typing import TYPE_CHECKING

import pytest

from .._core.build import installed_build
from .._core.gate import DEVICES
from .._core.text import counted
from ._hardware import gpu_count, working_gpu
from ._markers import needs_of

if TYPE_CHECKING:
    import torch

GPU_NAME = pytest.StashKey[str]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("torch-test-utils").addoption(
        "--torch-device",
        choices=DEVICES,
        default="cpu",
        help="device of the torch_device fixture (default: cpu); with cuda the run fails if there is no working GPU. "
        "Also spelled --device, unless something else defines that.",
    )


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> Generator[None, None, None]:
    """Accept ``--device`` by renaming it. Defining it would break every project that has its own."""
    positions = [index for index, word in enumerate(args) if word.partition("=")[0] == "--device"]
    # pytest takes the value of an unknown option for a path, and would look there for conftest files.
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
    if session.config.getoption("torch_device") == "cuda":
        try:
            session.config.stash[GPU_NAME] = working_gpu()
        except Exception as error:
            raise pytest.UsageError(
                f"the tests were asked to run on cuda, but there is no working GPU: {error}"
            ) from error


def pytest_report_header(config: pytest.Config) -> str:
    gpu = f" ({config.stash[GPU_NAME]})" if GPU_NAME in config.stash else ""
    return f"torch: {installed_build() or 'not installed'}, device: {config.getoption('torch_device')}{gpu}"


def device_of(item: pytest.Item) -> str:
    return "cuda" if needs_of(item).gpus else str(item.config.getoption("torch_device"))


def device_used(item: pytest.Item) -> str | None:
    """Return the device only for a test that asks for one: the others do not run on a GPU just because the run does."""
    asks = needs_of(item).gpus or "torch_device" in getattr(item, "fixturenames", ())
    return device_of(item) if asks else None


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
    import torch

    if device_of(request.node) == "cpu":
        return torch.device("cpu")
    # With the index, so that `tensor.device == torch_device` holds.
    return torch.device("cuda", torch.cuda.current_device())
