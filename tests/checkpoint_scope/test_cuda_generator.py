"""The state of a CUDA generator is never set, since cuDNN's RNNs would then seed their dropout again.

These tests use a stand-in that follows torch's CUDAGeneratorImpl.cpp. test_cuda.py has the test for a real GPU.
"""

import itertools
import threading
from types import SimpleNamespace

import pytest
import torch

from checkpoint_scope._graph import rng

CUDA = torch.device("cuda", 0)


class OldGenerator:
    """Draws the numbers 1, 2, 3 and so on. torch 2.3 has only these methods."""

    def __init__(self, device=CUDA):
        self.device, self.counter, self.resets_rnn_dropout = device, [0], False

    def draw(self):
        self.counter[0] += 1
        return self.counter[0]

    def get_state(self):
        return torch.tensor(self.counter)

    def set_state(self, state):
        self.counter[:], self.resets_rnn_dropout = state.tolist(), True


class Generator(OldGenerator):
    def graphsafe_get_state(self):
        return SimpleNamespace(counter=self.counter)

    def graphsafe_set_state(self, other):
        self.counter = other.counter


class RandomOp:
    def __init__(self, default, takes_generator, before_draw=lambda: None):
        self.default, self.takes_generator, self.before_draw = default, takes_generator, before_draw

    def position(self, name):
        return 0

    def argument(self, position, args, kwargs):
        return None

    def call(self, device, generator=None):
        self.before_draw()
        return (generator or self.default).draw()


@pytest.fixture
def install(monkeypatch):
    def install(default, threads=1):
        monkeypatch.setattr(torch, "Generator", type(default))
        monkeypatch.setattr(torch.cuda, "default_generators", (default,))
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
        monkeypatch.setattr(threading, "active_count", lambda: threads)
        monkeypatch.setattr(rng, "_taking_generator", lambda op: op if op.takes_generator else None)
        return default

    return install


@pytest.mark.parametrize(("takes_generator", "threads"), list(itertools.product([True, False], [1, 2])))
def test_recording_and_repeating_leave_the_generator_alone(install, takes_generator, threads):
    default = install(Generator(), threads)
    op = RandomOp(default, takes_generator)
    result, draw = rng.run(op, (), {"device": CUDA})
    assert (result, default.draw()) == (1, 2)
    assert (draw.repeat(op, (), {"device": CUDA}), default.draw()) == (1, 3)
    assert not default.resets_rnn_dropout


def test_draw_is_not_repeated_if_another_thread_came_in_between(install):
    default = install(Generator(), threads=2)
    assert rng.run(RandomOp(default, True, before_draw=default.draw), (), {"device": CUDA}) == (3, None)


@pytest.mark.parametrize("takes_generator", [True, False])
def test_torch_2_3_repeats_only_ops_that_take_a_generator(install, takes_generator):
    default = install(OldGenerator())
    result, draw = rng.run(RandomOp(default, takes_generator), (), {"device": CUDA})
    assert (result, draw is not None) == (1, takes_generator)
