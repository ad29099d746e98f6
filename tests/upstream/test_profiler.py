"""What the memory checks read from the profiler."""

import warnings

import pytest
import torch
from torch._C._profiler import _EventType
from torch.profiler import ProfilerActivity, profile


def allocate():
    return torch.empty(1000, dtype=torch.uint8)


def events_of(kind, **options):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True, with_stack=True, **options) as run:
        allocate()
    pending = list(run.profiler.kineto_results.experimental_event_tree())
    while pending:
        event = pending.pop()
        pending += event.children
        if event.tag == kind:
            yield event


def test_the_event_tree_has_allocations_and_python_calls():
    assert sorted(event.extra_fields.alloc_size for event in events_of(_EventType.Allocation)) == [-1000, 1000]
    assert "allocate" in [event.extra_fields.callsite.function_name for event in events_of(_EventType.PyCall)]


@pytest.mark.parametrize("record_shapes", [False, True])
def test_allocations_have_ids_only_if_shapes_are_recorded(record_shapes):
    ids = [event.extra_fields.allocation_id for event in events_of(_EventType.Allocation, record_shapes=record_shapes)]
    assert [each is not None for each in ids] == [record_shapes] * 2


@pytest.mark.isolated
@pytest.mark.upstream("python-calls-crash-the-profiler")
def test_python_calls_can_be_profiled():
    with torch.autograd.profiler.profile(use_kineto=True, with_stack=True) as run:
        torch.nn.Linear(2, 2)(torch.ones(2))
    assert "aten::linear" in [event.name for event in run.function_events]


@pytest.mark.upstream("pytorch/pytorch#180348")
def test_a_plain_profile_gives_no_warning(monkeypatch):
    monkeypatch.setattr(torch.profiler.profiler, "_WARNINGS_SHOWN", set(), raising=False)  # it is given only once
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with profile(activities=[ProfilerActivity.CPU]):
            allocate()
    messages = [str(each.message) for each in caught if each.category is UserWarning]
    assert not messages, messages


@pytest.mark.upstream("tree-drops-device-memory-events")
def test_a_free_outside_any_op_is_in_the_flat_list_but_for_an_accelerator_not_in_the_tree(torch_device):
    with torch.autograd.profiler.profile(use_kineto=True, profile_memory=True) as run:
        x = torch.empty(512, dtype=torch.uint8, device=torch_device)
        del x
    roots = [event.name for event in run.kineto_results.experimental_event_tree()]
    assert ("[memory]" in roots) == (torch_device.type == "cpu")
    assert [event.nbytes() for event in run.kineto_results.events() if event.name() == "[memory]"] == [512, -512]
