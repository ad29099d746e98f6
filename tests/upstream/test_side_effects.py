"""Things that should change nothing: broadcasting a buffer's own value, and giving a generator its own state."""

import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn


@pytest.mark.upstream("pytorch/pytorch#22095")
@pytest.mark.skipif(sys.platform == "win32", reason="gloo is bound to loopback by a Unix interface name")
@pytest.mark.skipif(not (dist.is_available() and dist.is_gloo_available()), reason="this torch has no gloo")
def test_ddp_leaves_the_version_of_a_buffer_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    model = nn.Linear(2, 2)
    model.register_buffer("constant", torch.ones(2))
    dist.init_process_group("gloo", init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        wrapper = nn.parallel.DistributedDataParallel(model)
        before = model.constant._version
        wrapper(torch.ones(2))
    finally:
        dist.destroy_process_group()
    assert model.constant._version == before, "version of the buffer"


@pytest.mark.upstream("set-state-resets-rnn-dropout")
@pytest.mark.requires_cuda
def test_setting_the_cuda_generator_to_its_own_state_changes_no_later_number():
    rnn, x = nn.LSTM(8, 8, 2, dropout=0.5).cuda(), torch.ones(4, 2, 8, device="cuda")

    def second_output(between):
        torch.manual_seed(0)
        rnn(x)
        between()
        return rnn(x)[0]

    plain = second_output(lambda: None)
    after_setting = second_output(lambda: torch.cuda.set_rng_state(torch.cuda.get_rng_state()))
    assert torch.equal(after_setting, plain), "new dropout"
