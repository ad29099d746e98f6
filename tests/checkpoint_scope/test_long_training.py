"""Thousands of training steps leave nothing behind."""

import gc
import sys
import weakref

import torch
import torch.nn.functional as F

from checkpoint_scope import gradient_checkpoint_scope
from tests.checkpoint_scope.oracle import hooks_are_on


def train(device, steps, warm_up, after_step=lambda batch: None):
    """Train with the cycle collector off. Returns the growth in storages, Python objects and Python's memory blocks."""
    torch.manual_seed(0)
    weight = torch.randn(8, 8, device=device, requires_grad=True)
    state, running_loss = torch.zeros(4, 8, device=device), torch.zeros((), device=device)
    watched, counts = weakref.WeakSet(), []

    def watch(tensor):
        watched.add(tensor.untyped_storage())
        return tensor

    gc.disable()
    gc.freeze()  # Leaves older objects out of the counts, and makes the collections below quick.
    try:
        for step in range(1, steps + 1):
            batch = watch(torch.randn(4, 8, device=device))
            with gradient_checkpoint_scope():
                hidden = watch(F.dropout(batch @ weight + state, 0.1))
                # These two outlive the step, and each is made from its value of the step before.
                state = watch(hidden.detach().tanh())
                running_loss = watch(0.9 * running_loss + hidden.detach().mean())
            loss, dropped = (hidden @ weight).mean(), weakref.ref(hidden.untyped_storage())
            del hidden
            assert dropped() is None
            if step % 10 != 5:  # A batch is skipped now and then, and its graph abandoned.
                loss.backward()
                with torch.no_grad():
                    weight -= 0.01 * weight.grad
            after_step(batch)
            if step in (warm_up, steps):
                storages, objects = len(watched), len(gc.get_objects())
                # The interpreter's free lists and its cache of attribute names fill slowly, and count as allocated.
                gc.collect()
                (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
                counts.append((storages, objects, sys.getallocatedblocks()))
    finally:
        gc.unfreeze()
        gc.enable()
    return [last - first for first, last in zip(*counts, strict=True)]


def test_memory_stays_flat(torch_device):
    """One object kept by each step would add 1,800."""
    storages, objects, blocks = train(torch_device, steps=2000, warm_up=200)
    assert storages == 0
    assert objects < 200
    assert blocks < 200
    assert not hooks_are_on()


def test_a_leak_would_be_seen():
    kept = []
    storages, _, _ = train(torch.device("cpu"), steps=20, warm_up=10, after_step=kept.append)
    assert storages == 10
