"""Tracks the public interface other than Python names: commands, pytest markers and options, and nox sessions."""
