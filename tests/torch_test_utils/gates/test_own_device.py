"""A project that chooses its device in its own way, and the devices beside cuda."""

import types

import pytest

CONFTEST = """
    def pytest_addoption(parser): parser.addoption("--device", default="cpu")
    def pytest_generate_tests(metafunc):
        if "device_name" in metafunc.fixturenames:
            metafunc.parametrize("device_name", metafunc.config.getoption("--device").split(","))
    """
ON_MPS = """
    import pytest
    @pytest.mark.torch_xfail("*", issue="i", device="mps")
    def test_it(device_name): assert not device_name.startswith("mps")
    """


@pytest.fixture(autouse=True)
def some_torch(pretend):
    return pretend()


def test_the_ini_option_makes_gates_and_results_follow_the_project_s_option(run, pytester, results):
    pytester.makeconftest(CONFTEST)
    result = run(ON_MPS, "--device", "cpu,mps:0", "-otorch_device_option=--device", "--torch-results=run.json")
    result.assert_outcomes(passed=1, xfailed=1)
    assert results()["device"] == "cpu,mps"
    assert [test["device"] for test in results()["tests"].values()] == ["cpu", "mps"]
    assert "Warning:" not in result.stdout.str()


def test_a_project_s_own_option_is_not_ignored_silently(run, pytester):
    pytester.makeconftest(CONFTEST)
    result = run(ON_MPS, "--device=mps", "-Werror")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["Warning: this project's own --device is mps,* set torch_device_option = --device *"])
    assert "Warning:" not in run(None).stdout.str()


def test_the_ini_option_must_name_an_option(run):
    result = run("def test_it(): pass", "-otorch_device_option=--accelerator")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*torch_device_option: pytest has no option --accelerator*"])


def test_the_hook_names_the_device_of_the_run_and_of_each_test(run, pytester, results):
    pytester.makeconftest("def pytest_torch_device(item): return 'cpu' if item and 'host' in item.name else 'XPU:1'")
    source = """
        import pytest
        pytestmark = pytest.mark.torch_xfail("*", issue="i", device="xpu")
        def test_host(): pass
        def test_kernel(): assert False
        """
    run(source, "--torch-results=run.json").assert_outcomes(passed=1, xfailed=1)
    assert [results()["device"], *(test["device"] for test in results()["tests"].values())] == ["xpu", "cpu", "xpu"]


@pytest.mark.parametrize("device", ["mps", "xpu"])
def test_a_run_on_another_kind_of_gpu(run, some_torch, results, device):
    some_torch.xpu = types.SimpleNamespace(current_device=lambda: 0, get_device_name=lambda: "Pretend X")
    source = f"""
        import pytest
        @pytest.mark.torch_xfail("*", issue="i", device="{device}")
        def test_it(torch_device): assert torch_device != ("{device}", 0)
        """
    run(source, f"--torch-device={device}", "--torch-results=run.json").assert_outcomes(xfailed=1)
    assert (results()["device"], results()["gpu"]) == (device, {"mps": "mps", "xpu": "Pretend X"}[device])
