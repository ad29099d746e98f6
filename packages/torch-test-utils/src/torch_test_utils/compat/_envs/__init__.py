"""Makes virtual environments that hold one torch release each."""
