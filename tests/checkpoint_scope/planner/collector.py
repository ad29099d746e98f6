"""Stands for a project's helper file that collects the auxiliary losses of its layers in a global list."""

LOSSES = []


def add(loss):
    LOSSES.append(loss)
