"""DDP, FSDP2 and collectives on two gloo ranks. The scenarios are in distributed_scenarios.py and share one launch."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch.distributed as dist

from tests.checkpoint_scope import distributed_scenarios
from tests.checkpoint_scope.planner import jobs, kernel_blocks
from tests.dynamo import require_dynamo
from torch_test_utils import torch_matches

pytestmark = [
    pytest.mark.skipif(not (dist.is_available() and dist.is_gloo_available()), reason="this torch has no gloo"),
    pytest.mark.skipif(sys.platform == "win32", reason="gloo is bound to loopback by a Unix interface name"),
]

NO_FSDP2_ON_CPU = "<2.7"
FSDP = [name for name in distributed_scenarios.SCENARIOS if name.startswith("fsdp")]
OTHERS = [name for name in distributed_scenarios.SCENARIOS if name not in FSDP]


@pytest.fixture(scope="module")
def check_on_both_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    names = OTHERS if torch_matches(NO_FSDP2_ON_CPU) else OTHERS + FSDP
    # `fit` plans no second calls of uncompiled blocks in a distributed job, so one scenario loads this plan.
    plan = jobs.at_floor(jobs.job(jobs.stack(kernel_blocks.Block, 3), shape=kernel_blocks.SHAPE))
    assert kernel_blocks.calls_again(plan)
    plan.save(folder / "second-calls.json")
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    with (folder / "log").open("w") as log:
        ranks = [
            subprocess.Popen(
                [sys.executable, "-m", "tests.checkpoint_scope.distributed_scenarios", str(rank), str(folder), *names],
                cwd=Path(__file__).parents[2],
                env=environment,
                stdout=log,
                stderr=log,
            )
            for rank in range(2)
        ]
    try:
        for process in ranks:
            process.wait(timeout=600)
    finally:
        for process in ranks:
            process.kill()
            process.wait()

    def check(name):
        for rank, process in enumerate(ranks):
            path = folder / f"rank{rank}.json"
            failures = json.loads(path.read_text()) if path.exists() else {}
            if name not in failures:
                pytest.fail(
                    f"rank {rank} ended early with status {process.returncode}:\n{(folder / 'log').read_text()}"
                )
            if failures[name]:
                pytest.fail(f"on rank {rank}:\n{failures[name]}", pytrace=False)

    return check


@pytest.mark.parametrize("name", OTHERS)
def test_ddp_and_collectives(check_on_both_ranks, name):
    """Each rank gets plain autograd's bits, from the same number of collectives."""
    if "compiled" in name:
        require_dynamo()
    check_on_both_ranks(name)


@pytest.mark.torch_skip(NO_FSDP2_ON_CPU, reason="torch's fully_shard needs CUDA")
@pytest.mark.parametrize("name", FSDP)
def test_fsdp2(check_on_both_ranks, name):
    """Each rank gets plain autograd's bits, from the same number of collectives, although weights are freed."""
    check_on_both_ranks(name)
