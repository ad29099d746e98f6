"""Ways to write to a tensor, some of which torch does not see."""

import ctypes

import torch


def fill_by_pointer(tensor, value):
    (ctypes.c_float * tensor.numel()).from_address(tensor.data_ptr())[:] = [value] * tensor.numel()


def add_one_by_pointer(tensor):
    changed = tensor.detach() + 1
    ctypes.memmove(tensor.data_ptr(), changed.data_ptr(), tensor.nbytes)


WRITES = {
    "in place": lambda t: t.detach().mul_(2),
    "slice": lambda t: t.detach()[1:3].zero_(),
    "out=": lambda t: torch.add(t.detach(), 1, out=t.detach()),
    "several out=": lambda t: torch.sort(t.detach() + 1, out=(t.detach(), torch.empty(0, dtype=torch.long))),
    "foreach": lambda t: torch._foreach_add_([t.detach()], 1),
    "index": lambda t: t.detach().index_put_((torch.tensor([0, 2]),), torch.tensor(3.0)),
    "random": lambda t: t.detach().normal_(),
    "from itself": lambda t: t.detach()[0].copy_(t.detach()[1]),
    ".data": lambda t: t.data.mul_(2),
    "storage": lambda t: t.untyped_storage().fill_(1),
}
UNSEEN_WRITES = {"numpy": lambda t: t.detach().numpy().fill(2), "pointer": add_one_by_pointer}


def poke(tensor):
    """Change one element of `tensor` through its data pointer, so that torch does not notice."""
    ctypes.c_float.from_address(tensor.data_ptr() + 28).value = 9
