"""Writes one of everything that users store, with the code of a release.

In an environment that has that release's packages, an old torch, nox and the release tools, and with the release
checked out in CHECKOUT:

    python -c "import runpy; runpy.run_path('tests/stored/make.py', run_name='__main__')" CHECKOUT

Pickles record the path of the code that made them, and runpy keeps that path relative. The files go to a folder beside
this script that is named after the commit. docs/internals/stored-formats.md says when to do this.
"""

import pickle
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn

import checkpoint_scope
import frontend_hooks
import torch_api_check
import torch_test_utils
from tests.stored import samples
from tools.interface import snapshots
from tools.workspace import find_packages
from torch_test_utils.memory._baselines import Tolerance

HERE = Path(__file__).resolve().parent
PACKAGES = (checkpoint_scope, frontend_hooks, torch_api_check, torch_test_utils)

REGISTRY = """\
# Every key of the registry.
format = 1

["owner/project#1"]
title = "A key gets lost"
torch = ">=1.0"
action = "xfail"
raises = ["KeyError", "torch_test_utils.Crashed"]
match = "lost key"
notes = "Free text."
fixed_by = "owner/project#3"
related = ["owner/project#4", "owner/project#5"]

["owner/project#1".cases.skipped]
title = "The interpreter gives up"
torch = "*"
action = "skip"

["owner/project#1".cases.elsewhere]
torch = "*"
device = "cuda"
platform = ["linux", "windows"]

[tracked]
title = "Works on every release"
url = "https://example.org/tracked"

[by-name]
title = "Half precision is missing"
torch = ["<=2.4", ">=2.5"]
untested = "==2.5"
python = ">=3.10"
raises = "NotImplementedError"
tests = ["test_suite.py::test_select*", "test_elsewhere.py"]
parameters = { dtype = "float16" }

[by-name.cases.by-id]
torch = "*"
strict = false
parameters = ["bfloat16", "int8"]

[by-name.cases.other-accelerators]
torch = "*"
device = ["mps", "xpu"]
tests = "test_suite.py"

[no-module]
title = "A module does not import"
torch = "*"
raises = "ImportError"
tests = "test_gated_import.py"
"""

ENDS_BADLY = """
import os
import pytest

@pytest.fixture
def leaky():
    yield
    raise OSError("cannot close")

def test_teardown(leaky):
    pass

@pytest.mark.isolated
def test_crash():
    os.abort()
"""

WRITE_MANIFEST = """
import pathlib, sys
from sure_release._manifest import Manifest, Release, dumps, sha256

dist = pathlib.Path(sys.argv[1])
names = ["sample-1.20240715.135107-py3-none-any.whl", "sample-1.20240715.135107.tar.gz"]
for name in names:
    (dist / name).write_bytes(f"stands in for {name}".encode())
files = {name: sha256(dist / name) for name in names}
versions, tag = ("1.20240715.135107", "1.20240715.135107+git.23d666c"), "sample-v1.20240715.135107"
release = Release("sample", *versions, files, "- A naïve note.", tag, {"setuptools": "84.2.1"}, ["other>=1"])
manifest = Manifest("23d666c" + "0" * 33, [release], {"sample": ["sample-v{version}"]})
(dist / "manifest.json").write_text(dumps(manifest), encoding="utf-8")
"""


def scope_objects():
    aten = torch.ops.aten
    for name, options in {
        "applied": {},
        "applied-expensive": {"keep": "expensive", "name": "block"},
        "applied-ops": {"keep": [aten.addmm, aten.mul.Tensor], "verify": True},
        "applied-predicate": {"keep": samples.is_gelu, "through": samples.Twice},
    }.items():
        model = samples.network()
        yield name, (model, checkpoint_scope.apply(model, "[01]", **options))

    layer = samples.encoder_layer()
    checkpoint_scope.apply(layer, nn.TransformerEncoderLayer)
    yield "applied-encoder-layer", layer

    scope = checkpoint_scope.gradient_checkpoint_scope
    yield "scopes", (scope(name="stored", keep="expensive"), scope(enabled=False))

    model = samples.network()
    with checkpoint_scope.apply(model, "[01]"), checkpoint_scope.report() as report:
        loss = model(torch.ones(3, 4)).sum()
    loss.backward()
    yield "report", (report, report.as_dict())


def planned_model(model=None):
    """A model with the plan of its lowest peak, and the error that named that peak."""
    model = samples.deep_network() if model is None else model
    try:
        checkpoint_scope.fit(model, lambda: samples.step(model), peak=0)
    except checkpoint_scope.BudgetError as error:
        return model, checkpoint_scope.fit(model, lambda: samples.step(model), peak=error.floor), error


def plan_objects():
    model, plan, error = planned_model()
    yield "planned", model
    yield "plan", (model, plan, str(plan), plan.curve)
    yield "budget-error", (error, str(error))
    yield "planned-with-second-calls", planned_model(samples.deep_network(torch.nn.RReLU))[0]


def write_plans(folder):
    folder.mkdir()
    model, plan, _ = planned_model()
    plan.save(folder / "floor.json")
    for name, peak in (("middle", (plan.peak + plan.curve[-1].peak) // 2), ("empty", "1GiB")):
        checkpoint_scope.fit(model, lambda: samples.step(model), peak=peak).save(folder / f"{name}.json")


def write_api_files(folder):
    """A recording of the installed torch, and the findings in a small project."""
    folder.mkdir()
    command = [sys.executable, "-m", "torch_api_check"]
    subprocess.run([*command, "record", folder / "recording.zip"], check=True)
    with tempfile.TemporaryDirectory() as scratch:
        samples.write_checked_project(Path(scratch))
        found = subprocess.run([*command, "check", "--format=json"], cwd=scratch, capture_output=True)
        (folder / "findings.json").write_bytes(found.stdout)
        report = torch_api_check.check([scratch])
    (folder.parent / "pickles/api-report.pickle").write_bytes(pickle.dumps(report))


def hook_objects():
    scaler = samples.Scaler()
    handles = [
        frontend_hooks.setup_post_hook_on_method(scaler, "scale", samples.add_one),
        frontend_hooks.setup_post_hook_on_method(scaler, "scale", samples.double, prepend=True),
        frontend_hooks.setup_pre_hook_on_method(scaler, "scale", samples.negate_argument),
        scaler.register_forward_hook(samples.count_call, always_call=True),
    ]
    spent = scaler.register_forward_hook(samples.add_one)
    spent.remove()
    yield "hooked-object", (scaler, handles, spent, frontend_hooks.list_hooks(scaler), type(scaler))

    scaler = samples.Scaler()
    scaler.scale = samples.hundredfold
    for name in ("scale", "scale_static", "scale_later"):
        frontend_hooks.setup_post_hook_on_method(scaler, name, samples.add_one)
    yield "hooked-methods", (scaler, scaler.scale_static, scaler.scale_later)

    frozen, stack = samples.Frozen(3), samples.Stack([1, 2])
    frontend_hooks.setup_post_hook_on_method(frozen, "scale", samples.add_one)
    frontend_hooks.setup_post_hook_on_method(stack, "total", samples.add_one)
    yield "hooked-frozen-and-list", (frozen, stack)

    model = samples.network()
    frontend_hooks.register_forward_hook(model, samples.add_one)
    frontend_hooks.setup_post_hook_on_method(model[1], "forward", samples.double)
    checkpoint_scope.apply(model, "[01]")
    yield "hooked-and-applied", model

    model = nn.Sequential(nn.ReLU())
    with frontend_hooks.capture(model, "0", inputs=True) as record:
        model(torch.tensor([-1.0, 2.0]))
    yield "capture", record


def utils_objects():
    with torch_test_utils.measure_memory() as measurement:
        kept = torch.ones(1000) * 2
    del kept
    yield "measurement", (measurement, measurement.on("cpu"), measurement.alive_at_end[0])

    baselines = Path("torch-memory-baselines.json")
    tolerance = Tolerance("2%")
    yield "memory-baseline", torch_test_utils.MemoryBaseline(baselines, "t::test", tolerance=tolerance, update=False)

    waits = torch_test_utils.ShutdownWaits(sigint=1, sigkill=3)
    context = torch_test_utils.NonDaemonicSpawnContext(process_pre_init_func=samples.prepare_child, waits=waits)
    yield "spawn-context", context


def public_objects():
    """Functions and classes pickle as their module and name, and errors as their class and message."""
    public = {f"{package.__name__}.{name}": getattr(package, name) for package in PACKAGES for name in package.__all__}
    named = {name: value for name, value in public.items() if getattr(value, "__name__", "") == name.split(".")[1]}
    yield "public-names", named
    errors = {name: kind for name, kind in named.items() if isinstance(kind, type) and issubclass(kind, Exception)}
    del errors["checkpoint_scope.BudgetError"]  # it takes more arguments, and has a pickle of its own
    yield "errors", {name: kind("the message") for name, kind in errors.items()}


def write_pickles(folder):
    folder.mkdir()
    for objects in (scope_objects, plan_objects, hook_objects, utils_objects, public_objects):
        for name, value in objects():
            (folder / f"{name}.pickle").write_bytes(pickle.dumps(value))
            if name in ("hooked-and-applied", "planned"):
                torch.save(value, folder / f"{name}.pt")


def write_pytest_files(folder):
    (folder / "upstream-issues.toml").write_text(REGISTRY, encoding="utf-8")
    with tempfile.TemporaryDirectory() as scratch:
        project = Path(scratch)
        shutil.copy(folder / "upstream-issues.toml", project)
        shutil.copy(HERE / "suite.txt", project / "test_suite.py")
        shutil.copy(HERE / "suite.txt", folder)

        def pytest(results, *arguments):
            command = [sys.executable, "-m", "pytest", "-q", f"--torch-results={folder / results}", *arguments]
            subprocess.run(command, cwd=project, capture_output=True)

        pytest("results-clean.json", "--torch-memory-update", "-k", "whole or parts")
        pytest("results-every-outcome.json")
        (project / "test_gated_import.py").write_text("import nothing_of_the_kind\n")
        (project / "test_ends_badly.py").write_text(ENDS_BADLY)
        (project / "upstream-issues.toml").rename(project / "known.toml")
        pytest("results-every-phase.json", "-o", "torch_registry=known.toml")
        (project / "known.toml").rename(project / "upstream-issues.toml")
        (project / "test_unimportable.py").write_text("import nothing_of_the_kind\n")
        pytest("results-incomplete.json")
        shutil.copy(project / "torch-memory-baselines.json", folder)


def write_interface(folder, checkout):
    folder.mkdir()
    found = {package.name: snapshots.package_items(package.name, sys.executable) for package in find_packages(checkout)}
    for name, items in (found | {snapshots.NOX: snapshots.nox_items(checkout, sys.executable)}).items():
        if items:
            (folder / f"{name}.txt").write_text(snapshots.render(items), encoding="utf-8")


def main(checkout):
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=checkout, text=True)[:7]
    for package in PACKAGES:
        if not package.__long_version__.endswith(f"+git.{commit}"):
            sys.exit(f"{package.__name__} is {package.__long_version__}. Install it from {checkout}.")
    folder = HERE / commit
    (folder / "dist").mkdir(parents=True)
    write_pickles(folder / "pickles")
    write_plans(folder / "plans")
    write_api_files(folder / "api")
    write_pytest_files(folder)
    write_interface(folder / "interface", Path(checkout))
    shutil.copy(Path(checkout, "upstream-issues.toml"), folder / "own-upstream-issues.toml")
    subprocess.run([sys.executable, "-c", WRITE_MANIFEST, folder / "dist"], cwd=checkout, check=True)


if __name__ == "__main__":
    main(sys.argv[1])
