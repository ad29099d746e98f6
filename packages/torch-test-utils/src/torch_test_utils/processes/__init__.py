"""Child processes that can have children of their own, and that never outlive their parent."""

from ._spawn import NonDaemonicSpawnContext, NonDaemonicSpawnProcess
from ._waits import ShutdownWaits

__all__ = ["NonDaemonicSpawnContext", "NonDaemonicSpawnProcess", "ShutdownWaits"]
