"""The pytest entry point. Nothing that it loads may import torch."""

pytest_plugins = [
    "torch_test_utils.gates._plugin",
    "torch_test_utils.isolation._plugin",
    "torch_test_utils.memory._plugin",
]
