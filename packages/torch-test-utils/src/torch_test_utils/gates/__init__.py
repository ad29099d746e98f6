"""Version gates that cannot go stale. The markers and fixtures come with the pytest plugin."""

from ._specifier import torch_matches

__all__ = ["torch_matches"]
