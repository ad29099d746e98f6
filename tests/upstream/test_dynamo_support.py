"""On which Pythons torch.compile works, and so where `require_dynamo` may skip a test."""

import pytest
import torch


@pytest.mark.upstream("dynamo-lags-python", case="312")
@pytest.mark.upstream("dynamo-lags-python", case="313")
@pytest.mark.upstream("dynamo-lags-python", case="314")
def test_the_compiler_supports_every_python_that_torch_installs_on():
    assert torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1)).item() == 2
    assert torch._dynamo.is_dynamo_supported()
