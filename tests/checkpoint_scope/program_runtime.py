"""The functions that a random program may call, and the code that runs a program and records its results."""

import contextlib
import ctypes
import gc
import threading
import traceback
import warnings
import weakref
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from checkpoint_scope._engine.tracker import this_thread
from tests.checkpoint_scope.oracle import hooks_are_on

FILENAME = "<random program>"


def no_scope(**options):
    return contextlib.nullcontext()


def describe(value):
    """Convert the tensors in `value` to plain data, which is equal only for tensors with the same bits and layout."""
    if isinstance(value, (list, tuple)):
        return [describe(item) for item in value]
    if not isinstance(value, torch.Tensor):
        return value
    data = value.detach().resolve_conj().resolve_neg().flatten()
    data = torch.empty(data.shape, dtype=data.dtype).copy_(data)
    bits = bytes(data.view(torch.uint8).tolist())
    return type(value), value.dtype, tuple(value.shape), value.stride(), value.requires_grad, bits


@contextlib.contextmanager
def default_dtype(dtype):
    previous = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(previous)


def in_thread(function, *args, **kwargs):
    outcome = {}

    def call():
        try:
            outcome["value"] = function(*args, **kwargs)
        except BaseException as error:
            outcome["error"] = error

    thread = threading.Thread(target=call)
    thread.start()
    thread.join()
    if "error" in outcome:
        raise outcome.pop("error")
    return outcome.pop("value")


def poke(tensor):
    """Flip the lowest bit of the first element of `tensor` through its data pointer, so that torch does not notice."""
    ctypes.c_uint8.from_address(tensor.data_ptr()).value ^= 1


class Product(torch.autograd.Function):
    """Multiplies two tensors. Backward passes the saved inputs to `watch`, so that a leak of them is detected."""

    @staticmethod
    def forward(ctx, a, b, watch):
        ctx.watch = watch
        ctx.save_for_backward(a, b)
        return a * b

    @staticmethod
    def backward(ctx, grad):
        a, b = map(ctx.watch, ctx.saved_tensors)
        return grad * b, grad * a, None


class Tanh(torch.autograd.Function):
    """Saves its output and an intermediate."""

    @staticmethod
    def forward(ctx, x):
        out = x.tanh()
        ctx.save_for_backward(out, 1 + out)
        return out

    @staticmethod
    def backward(ctx, grad):
        out, shifted = ctx.saved_tensors
        return grad * (1 - out) * shifted


class ByPointer(torch.autograd.Function):
    """Fills its output where no dispatch mode can see it, as a Triton kernel does."""

    @staticmethod
    def forward(ctx, x):
        source = x.contiguous()
        out = torch.zeros(x.shape, dtype=x.dtype)
        ctypes.memmove(out.data_ptr(), source.data_ptr(), out.numel() * out.element_size())
        return out

    @staticmethod
    def backward(ctx, grad):
        return grad


class Halve(torch.autograd.Function):
    """Halves its input in place."""

    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(0.5)

    @staticmethod
    def backward(ctx, grad):
        return grad * 0.5


@dataclass
class Outcome:
    """The results of one run of a program. It holds no tensors, so it keeps no memory alive."""

    shown: list = field(default_factory=list)
    state: dict = field(default_factory=dict)
    error: str | None = None
    error_line: int | None = None
    in_backward: bool = False
    alive_at_backward: list = field(default_factory=list)
    leaked: int = 0
    hooks_left: bool = False


class World:
    """The parameters, buffers and helper functions of one run. The dict `names` holds the program's globals."""

    def __init__(self, scope, number=0):
        """Set up run `number` of a program. The program reads that number from its global `run`."""
        torch.default_generator.manual_seed(number)
        self.outcome = Outcome()
        self.watched, self.watched_in_backward, self.packed_by = weakref.WeakSet(), weakref.WeakSet(), set()
        self.outsider = torch.ones(3, requires_grad=True)
        self.generator = torch.Generator().manual_seed(1)
        self.tensors = {
            **{name: torch.randn(4, 4, requires_grad=True) for name in ("p0", "p1", "p2")},
            "bias": torch.randn(4, requires_grad=True),
            "data": torch.randn(4, 4),
            "buffer": torch.randn(4, 4),
            "mean": torch.zeros(4),
            "var": torch.ones(4),
        }
        self.names = {
            **self.tensors,
            "params": [tensor for tensor in self.tensors.values() if tensor.requires_grad],
            "scope": scope,
            "run": number,
            "generator": self.generator,
            "torch": torch,
            "F": F,
            "aten": torch.ops.aten,
            "suppress": contextlib.suppress,
            **{f.__name__: f for f in (checkpoint, default_dtype, in_thread, poke, Tanh, ByPointer, Halve)},
            **{
                f.__name__: f
                for f in (
                    self.watch,
                    self.show,
                    self.product,
                    self.offload,
                    self.hooks_in_force,
                    self.backward,
                    self.grad,
                )
            },
        }

    def watch(self, tensor):
        self.watched.add(tensor.untyped_storage())
        return tensor

    def show(self, *values):
        self.outcome.shown.append(describe(values))

    def product(self, a, b):
        watched = self.watched_in_backward

        def watch(tensor):
            watched.add(tensor.untyped_storage())
            return tensor

        return Product.apply(*torch.broadcast_tensors(a, b), watch)

    def offload(self, label):
        """Return saved-tensor hooks that store a copy of each tensor.

        The copy has the original's strides, because strides decide the order in which a kernel sums.
        """
        packed_by, outsider = self.packed_by, self.outsider.data_ptr()

        def pack(tensor):
            if tensor.data_ptr() == outsider:
                packed_by.add(label)
            tensor = tensor.detach()
            whole = tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0)
            return whole.clone().as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

        return saved_tensors_hooks(pack, lambda tensor: tensor)

    def hooks_in_force(self):
        """Return the labels of the `offload` blocks whose hooks would receive a tensor that is saved now."""
        self.packed_by.clear()
        self.outsider.sin()
        return sorted(self.packed_by)

    def backward(self, loss, **options):
        with self._differentiating():
            loss.backward(**options)

    def grad(self, loss, inputs, **options):
        with self._differentiating():
            found = torch.autograd.grad(loss, inputs, allow_unused=True, **options)
        return [
            torch.zeros_like(x) if gradient is None else gradient for x, gradient in zip(inputs, found, strict=True)
        ]

    @contextlib.contextmanager
    def _differentiating(self):
        self.outcome.alive_at_backward.append(len(self.watched))
        self.outcome.in_backward = True
        yield
        self.outcome.in_backward = False

    def execute(self, code, threaded):
        outcome = self.outcome
        try:
            exec(code, self.names)
            self.names["program"]()
        except Exception as error:
            kind = RuntimeError if isinstance(error, RuntimeError) else type(error)
            outcome.error = f"{kind.__name__}: {error}"
            frames = traceback.walk_tb(error.__traceback__)
            outcome.error_line = [line for frame, line in frames if frame.f_code.co_filename == FILENAME][-1]
        outcome.state = {name: describe([tensor, tensor.grad]) for name, tensor in self.tensors.items()}
        outcome.state["RNG state"] = torch.get_rng_state().tolist(), self.generator.get_state().tolist()
        outcome.state["settings"] = torch.get_default_dtype(), torch.is_grad_enabled()
        for name in self.tensors:
            self.watch(self.tensors[name])
        self.names.clear()
        self.tensors.clear()
        outcome.leaked = len(self.watched) + len(self.watched_in_backward)
        if threaded:
            # Backward ran in another thread, which cannot remove this thread's hooks. The scope removes them when
            # this thread next saves a tensor, so save one.
            self.outsider.sin()
        outcome.hooks_left = hooks_are_on()
        return outcome


def run(source, scope, number=0, around=contextlib.nullcontext):
    """Run a program with the cycle collector off."""
    code = compile(source, FILENAME, "exec")
    was_on = gc.isenabled()
    gc.disable()
    try:
        with warnings.catch_warnings(), around():
            warnings.simplefilter("ignore")
            return World(scope, number).execute(code, threaded="in_thread(backward" in source)
    finally:
        for region in list(this_thread().regions.values()):  # a scope whose result has leaked
            region.end_recipes()
        # Remove leftover hooks, which `execute` has already reported, so that they do not affect the next run. Check
        # twice, because the first check can itself make a scope remove its hooks.
        while hooks_are_on() and hooks_are_on():
            saved_tensors_hooks(None, None).__exit__()
        if was_on:
            gc.enable()
