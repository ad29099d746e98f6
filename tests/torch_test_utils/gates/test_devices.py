"""Choosing the device, and skipping for missing hardware."""

import types

import pytest
import torch

HARDWARE = """
    from pytest import mark
    def test_plain(): pass
    def test_generic(torch_device): print("generic on", torch_device)
    @mark.requires_cuda
    def test_cuda(torch_device): assert torch_device == ("cuda", 0)
    @mark.requires_gpus(2)
    def test_two(): pass
    @mark.skip_on_rocm
    def test_rocm(): pass
    @mark.requires_cuda
    @mark.torch_xfail("*", issue="a/b#1", device="cuda")
    def test_gated(): assert 0
    """


def test_tensors_land_on_the_device_of_the_run(torch_device, pytestconfig):
    assert torch_device.type == pytestconfig.getoption("torch_device")
    assert torch.ones(1, device=torch_device).device == torch_device


@pytest.mark.requires_cuda
def test_a_cuda_test_gets_the_gpu_whatever_the_run_chose(torch_device):
    assert torch.ones(1, device=torch_device).is_cuda


@pytest.mark.parametrize(
    ("machine", "skipped"),
    [
        ({}, ["cuda", "gated", "two"]),
        ({"gpus": 1, "cuda": "12.8"}, ["two"]),
        ({"gpus": 2, "hip": "6.4"}, ["rocm"]),
    ],
)
def test_markers_skip_for_what_is_missing(run, pretend, results, machine, skipped):
    pretend(**machine)
    assert run(HARDWARE, "--torch-results=run.json").ret == 0
    found = [name for name, test in results()["tests"].items() if test["outcome"] == "skipped"]
    assert found == [f"test_it.py::test_{name}" for name in skipped]


@pytest.mark.parametrize("option", [["--torch-device=cuda"], ["--device", "cuda"], ["--device=cuda"]])
def test_a_cuda_run_records_which_tests_used_the_gpu(run, pretend, results, option):
    pretend("2.7.1+cu128", gpus=1, cuda="12.8")
    result = run(HARDWARE, *option, "-s", "--torch-results=run.json")
    result.stdout.fnmatch_lines(
        ["torch: 2.7.1+cu128 (CUDA 12.8, git 0123456), device: cuda (Pretend 100)", "*generic on ('cuda', 0)"]
    )
    assert (results()["device"], results()["gpu"]) == ("cuda", "Pretend 100")
    on_gpu = [name for name, test in results()["tests"].items() if test["device"] == "cuda"]
    assert on_gpu == [f"test_it.py::test_{name}" for name in ("cuda", "gated", "generic")]


@pytest.mark.parametrize(
    ("machine", "cause"),
    [({}, "built without CUDA"), ({"cuda": "12.8"}, "sees no GPU"), ({"cuda": "12.8", "gpus": 1}, "no kernel image")],
)
def test_a_cuda_run_fails_without_a_working_gpu(run, pretend, results, machine, cause):
    def ones(size, device):
        raise RuntimeError("no kernel image is available")

    pretend(**machine).ones = ones
    result = run(HARDWARE, "--device", "cuda", "--torch-results=run.json")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines([f"*no working GPU*{cause}*"])
    assert not results()["clean"]


def test_real_torch_without_a_gpu_fails_a_cuda_run(run):
    result = run("def test_a(): pass", "--device", "cuda")
    assert result.ret == (pytest.ExitCode.OK if torch.cuda.is_available() else pytest.ExitCode.USAGE_ERROR)


def test_a_project_keeps_its_own_device_option(run, pytester):
    pytester.makeini("[pytest]\ntestpaths = deep/suite")
    pytester.makepyfile(
        **{
            "deep/suite/conftest": "def pytest_addoption(parser): parser.addoption('--device')",
            "deep/suite/test_own": """
                def test_own(pytestconfig):
                    assert (pytestconfig.option.device, pytestconfig.option.torch_device) == ("cuda", "cpu")
                """,
        }
    )
    run(None, "--device", "cuda").assert_outcomes(passed=1)


def test_a_run_on_an_out_of_tree_backend(run, pretend, results):
    pretend().npu = types.SimpleNamespace(current_device=lambda: 1)
    source = "def test_it(torch_device): assert torch_device == ('npu', 1)"
    run(source, "--torch-device=npu", "--torch-results=run.json").assert_outcomes(passed=1)
    assert (results()["device"], results()["gpu"]) == ("npu", "npu")


@pytest.mark.parametrize(
    ("name", "message"), [("cdua", "torch knows no device 'cdua'*import the package"), ("cuda:1", "invalid choice")]
)
def test_a_name_that_is_no_type_of_device_is_refused(run, name, message):
    result = run("def test_it(): pass", f"--torch-device={name}")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines([f"*{message}*"])
