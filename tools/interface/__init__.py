"""The part of the public interface that is not Python names: commands, pytest's markers and options, nox sessions."""
