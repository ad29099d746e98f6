"""A plan after planning: its file, its plot, copies of its model, and other batches."""

import copy
import json
import os
import pickle

import pytest
import torch
from torch import nn

from benchmarks.fit.measure import peak_of
from checkpoint_scope import Plan, fit
from tests.checkpoint_scope.planner import jobs


@pytest.fixture(scope="module")
def plan():
    job = jobs.job()
    with fit(job.model, job.step, peak=1.3 * job.floor()) as plan:
        return plan


@pytest.fixture
def path(plan, tmp_path):
    plan.save(tmp_path / "plan.json")
    return tmp_path / "plan.json"


def test_a_loaded_plan_is_the_same_plan_and_runs_no_step(plan, path):
    job = jobs.job()
    plain, gradients = jobs.plain_run(job)
    with job.model.register_forward_pre_hook(pytest.fail):
        Plan.load(path, job.model)
        loaded = Plan.load(str(path), job.model)
    assert (str(loaded), loaded.curve, loaded.names) == (str(plan), plan.curve, plan.names)
    peak, planned_gradients = job.run()
    assert peak == plan.peak and jobs.same(planned_gradients, gradients)
    loaded.remove()
    assert peak_of(job.step) == plain


class Other(jobs.Layer):
    pass


@pytest.mark.parametrize(
    "other", [lambda: jobs.stack(depth=5), lambda: jobs.stack(lambda: jobs.Layer(16)), lambda: jobs.stack(Other)]
)
def test_a_plan_for_another_model_is_refused(path, other):
    model = other()
    hooks = jobs.hooks_of(model)
    with pytest.raises(ValueError, match="plan.json was made for another model.*Run fit"):
        Plan.load(path, model)
    assert jobs.hooks_of(model) == hooks


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\n"), ("utf-8", "\r\n"), ("utf-16", "\r\n")])
def test_a_file_that_an_editor_saved_again_loads(plan, path, encoding, newline):
    path.write_text(path.read_text(), encoding=encoding, newline=newline)
    assert str(Plan.load(path, jobs.stack())) == str(plan)


def changed(**fields):
    return lambda text: json.dumps({**json.loads(text), **fields})


DAMAGE = {
    "not JSON": lambda text: text[: len(text) // 2],
    "not a file that Plan.save wrote": lambda text: "[]",
    "has format 2, and this version reads 1. Upgrade": changed(format=2),
    "'peak' is missing or is not a valid int": changed(peak="6GiB"),
    "'name' is missing": changed(blocks=[{"rule": {}}]),
    "must consist of 0 and 1": changed(blocks=[{"rule": {"mm": "yes"}}]),
    "the curve is empty": changed(curve=[]),
    "larger than the limit of 16 MiB": lambda text: text + " " * (16 << 20),
    "deeper than the limit of 16": lambda text: "[" * 17 + "]" * 17,
    "nested deeper than the limit": lambda text: "[" * 10**6,
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_file_is_refused_in_one_line(path, message):
    path.write_text(DAMAGE[message](path.read_text()))
    with pytest.raises(ValueError, match=f"^cannot load the plan .*plan.json: .*{message}.*$"):
        Plan.load(path, jobs.stack())


def test_a_failed_save_names_the_path_and_leaves_nothing(plan, tmp_path):
    (tmp_path / "folder").mkdir()
    for target in (tmp_path / "folder", tmp_path / "missing" / "plan.json"):
        with pytest.raises(OSError, match=target.name):
            plan.save(target)
    assert [each.name for each in tmp_path.rglob("*")] == ["folder"]


@pytest.mark.skipif(os.name == "nt", reason="needs links and POSIX permissions")
def test_saving_again_keeps_a_link_and_the_permissions(plan, path, tmp_path):
    path.write_text(changed(budget=1)(path.read_text()))
    path.chmod(0o640)
    (link := tmp_path / "latest.json").symlink_to(path)
    plan.save(link)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o640
    assert Plan.load(path, jobs.stack()).budget == plan.budget


@pytest.mark.parametrize("content", [b'{"hidden_size": 32}', b"[1]", b"import torch", b"\x80\x02", b'"kind"'])
def test_saving_replaces_an_empty_file_but_none_of_another_kind(plan, tmp_path, content):
    (path := tmp_path / "config.json").write_bytes(content)
    with pytest.raises(FileExistsError, match="replaces only a plan.*config.json"):
        plan.save(path)
    assert path.read_bytes() == content
    path.write_bytes(b"")
    plan.save(path)
    assert Plan.load(path, jobs.stack()).names == plan.names


def test_the_plot_shows_the_curve(plan, tmp_path):
    figure = plan.plot(tmp_path / "curve.svg")
    assert list(figure.axes[0].lines[0].get_xdata()) == [point.peak / 2**20 for point in plan.curve]
    assert "<svg" in (tmp_path / "curve.svg").read_text()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda thing: pickle.loads(pickle.dumps(thing))])
def test_a_copy_keeps_the_plan_and_a_plan_copied_with_it_removes_it(path, duplicate):
    original = jobs.job()
    plain, gradients = jobs.plain_run(original)
    with Plan.load(path, original.model) as plan:
        model, its_plan = duplicate((original.model, plan))
    assert list(model.state_dict()) == list(original.model.state_dict())
    job = jobs.job(model)
    peak, copied_gradients = jobs.plain_run(job)
    assert peak == plan.peak and jobs.same(copied_gradients, gradients)
    its_plan.remove()
    assert peak_of(job.step) == plain


@pytest.mark.parametrize("shape", [(1, 1), (2, 17), (7, 64), (96,)])
def test_other_batch_shapes_stay_exact(path, shape):
    job = jobs.job(shape=(*shape, jobs.WIDTH))
    plain, gradients = jobs.plain_run(job)
    Plan.load(path, job.model)
    peak, planned_gradients = job.run()
    assert jobs.same(planned_gradients, gradients)
    assert peak < plain or shape == (1, 1)


def test_inference_is_unaffected():
    model = nn.Sequential(*(nn.TransformerEncoderLayer(jobs.WIDTH, 2, 64, batch_first=True) for _ in range(3)))
    batch = torch.randn(2, 8, jobs.WIDTH)
    with torch.no_grad():
        expected = model.eval()(batch)
    assert jobs.at_floor(jobs.job(model.train())).names
    with torch.no_grad():
        assert torch.equal(model.eval()(batch), expected)
