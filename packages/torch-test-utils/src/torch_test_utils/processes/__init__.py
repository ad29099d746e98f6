"""Child processes that may have children of their own, and that always end."""

from ._spawn import NonDaemonicSpawnContext, NonDaemonicSpawnProcess
from ._waits import ShutdownWaits

__all__ = ["NonDaemonicSpawnContext", "NonDaemonicSpawnProcess", "ShutdownWaits"]
