"""FSDP2 gives each module that it shards a new class."""

import sys

import pytest

from frontend_hooks import register_forward_hook, remove_hooks
from frontend_hooks import setup_post_hook_on_method as post
from tests.frontend_hooks.samples import plus1, times2

torch = pytest.importorskip("torch")

from tests.frontend_hooks.modules import ONE, linear  # noqa: E402

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="uses gloo on the loopback interface of Linux"),
    pytest.mark.torch_skip("<2.7", reason="fully_shard is public from 2.6, and runs on the CPU from 2.7"),
]


@pytest.fixture
def mesh(monkeypatch):
    from torch.distributed.device_mesh import init_device_mesh

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("order", ["hook shard", "shard hook"])
def test_fully_shard_in_either_order(mesh, order):
    from torch.distributed.fsdp import FSDPModule, fully_shard

    module = linear()
    for step in order.split():
        if step == "shard":
            fully_shard(module, mesh=mesh)
        else:
            post(module, "forward", plus1)
            register_forward_hook(module, times2)
    output = module(ONE)
    output.backward()
    assert (output.item(), module.weight.grad.full_tensor().item()) == (22, 2)
    remove_hooks(module)
    assert (module(ONE).item(), type(module).__bases__) == (10, (FSDPModule, torch.nn.Linear))
