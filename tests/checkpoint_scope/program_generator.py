"""Generates random programs. Each statement is first tried on plain autograd, so most programs run to the end."""

import random
import re
import warnings
from dataclasses import dataclass, replace

import torch

from tests.checkpoint_scope.program_runtime import World, no_scope, run

# In a template, {a}, {b} and {c} are tensors, {n} is a small number and p{k} is a parameter.
# A program is run several times, and `run` is the number of the run.
VIEWS = """
{a}.t()
{a}.detach()
{a}[1:3]
{a}[:, 1:]
{a}[{n}]
{a}[:, {n}, None]
{a}[::2]
{a}[{n}].expand(4, 4)
{a}.diagonal()
{a}.view(2, 8)
{a}.reshape(4, 4)
{a}.flatten()[{n}:].unfold(0, 4, 2)[:4]
{a}.as_strided((4, 4), (2, 1), {n})
{a}.as_strided((4, 4), (1, 4), 0)
{a}.detach().view(torch.int32)
{a}.detach().view(torch.int16)[..., 1::2].view(torch.bfloat16)
{a}.view(torch.float32)
{a}.chunk(2)[1]
{a}.unbind()[{n}]
{a}.contiguous()
{a}.float()
aten._unsafe_view({a} + 1, (4, 4))
torch.view_as_complex({a}.view(4, 2, 2)).conj().imag.repeat(1, 2)
torch.cat([{a}, {b}])[{n}:{n} + 4]
"""
# Expressions without side effects. The attention keys and values are expanded to the same shape, because torch corrupts
# its heap if their lengths differ.
PURE = """
{a} + {b}
{a} - 0.5 * {b}
{a} * {b}
{a} * {a}
{a} / (1 + {b}.abs())
{a} @ {b}
{a}.sin()
{a}.tanh()
{a}.sigmoid()
torch.lstm_cell({a}, ({b}, {c}), p0.repeat(4, 1), p1.repeat(4, 1))[0]
torch.gru_cell({a}, {b}, p0.repeat(3, 1), p1.repeat(3, 1))
{a}.relu()
{a}.clone()
{a}.softmax(-1)
{a}.cumsum(0)
{a}.sum(0)
{a}.mean()
{a}.repeat(run + 1, 1).sin()[-4:]
({a}[: 1 + run % 3] * 2).sum(0)
{a} * (run + 0.5)
{a}.bfloat16()
{a}.double().cos().float()
{a}.max(0).values
{a}.sort().values
{a}.gather(0, {b}.argsort(0))
{a}[{b} > 0].sum() * {c}
{a}[[0, 2, 2, 1]]
{a} * {b}.detach().sum().item()
{a} * torch.tensor([1.0, -2.0, 0.5, {n}])
{a} * (torch.arange(4) / 3)
{a} + torch.ones(4, 4)
({a} * {b}).relu_()
({a} + 1).t_()
torch.empty(4, 4).fill_({n}) + {a}
torch.empty_like({a}).copy_({b})
torch.where({a} > 0, {b}, {c})
torch.addcmul({a}, {b}, {c})
torch.stack([{a}, {b}]).amax(0)
torch.mul(*torch.var_mean({a}, 0))
torch.einsum("ij,kj->ik", {a}, {b})
torch.mul(*torch._foreach_sin([{a}, {b}]))
torch.fft.ifft(torch.fft.fft({a}).conj() * {b}).real
F.gelu({a})
F.linear({a}, {b}, bias)
F.linear({a}, p{k})
F.linear({a}.view(2, 2, 4), p{k}, bias).view(4, 4)
F.layer_norm({a}, (4,), bias)
F.conv1d({a}[None], {b}[..., None], bias)[0]
F.scaled_dot_product_attention({a}[None, None], {b}.expand(1, 1, 4, 4), {c}.expand(1, 1, 4, 4))[0, 0]
product({a}, {b})
Tanh.apply({a})
ByPointer.apply({a})
F.dropout({a}, 0.5)
torch.native_dropout({a}, 0.5, True)[0]
{a} + torch.randn_like({a})
{a} * torch.rand(4, 4)
{a} * torch.empty(4, 4).uniform_()
{a} * torch.bernoulli({b}.detach().sigmoid())
{a}[torch.randperm(4)]
"""
# Expressions that use a generator or running statistics. They are never generated inside torch's `checkpoint`, which
# would repeat their side effects.
EFFECTS = """
{a} + torch.randn(4, 4, generator=generator)
{a} * torch.empty(4, 4).bernoulli_(0.5, generator=generator)
{a} * torch.poisson({b}.detach().abs(), generator)
{a} * torch.rand(4, generator=torch.Generator().manual_seed({n}))
{a} * torch.rand(4, generator=torch.default_generator)
F.batch_norm({a}, mean, var, bias, None, training=True)
F.batch_norm({a}, mean, var, training=True).relu()
F.batch_norm({a}, mean, var, bias, bias, training=False)
F.instance_norm({a}[None], mean, var)[0]
{a} * var + mean
"""
# Autograd saves RReLU's noise tensor before the op fills it, so a saved-tensor hook would copy uninitialised memory.
# RReLU is therefore not generated inside an `offload` block.
RRELU = "F.rrelu({a}, training=True)"
# torch uses another backward formula for `prod` under any dispatch mode, including an open scope. So this expression is
# left out of programs that may run backward inside a scope.
PRODUCT = "torch.stack([{a}, {b}]).prod(0)"
WRITES = """
{a}.add_({b})
{a}.mul_({b})
{a}.mul_(0.5)
{a}.relu_()
{a}.sigmoid_()
{a}.copy_({b})
{a}.add_({a}[{n}].clone())
{a}.masked_fill_({b} > 0, 0.25)
{a}.index_add_(0, torch.tensor([0, 0, 3, 1]), {b})
{a}.addmm_({b}, {c})
{a}[{n}] = {b}[0]
{a}[1:3] *= 2
{a}[:, {n}].zero_()
{a}[{b} > 0] = 0.5
{a}.diagonal().add_(1)
{a}.t_()
{a}.unsqueeze_(0).squeeze_(0)
{a}.detach().clamp_(-0.5, 0.5)
{a}.detach().normal_()
{a}.detach().uniform_(generator=generator)
{a}.detach().view(torch.int32).bitwise_and_(-65536)
F.dropout({a}, 0.5, inplace=True)
Halve.apply({a})
torch._foreach_mul_([{a}, {b}], 0.5)
torch.add({b}.detach(), {c}.detach(), out={a}.detach())
torch.mm({b}.detach(), {c}.detach(), out={a}.detach())
torch.rand(4, 4, out={a}.detach())
buffer.lerp_({a}.detach(), 0.1)
"""
# Writes that autograd cannot detect, because they do not increment the tensor's version counter.
UNSEEN = """
poke({a})
{a}.data.mul_(0.5)
{a}.data[{n}] = 0.25
"""
CONDITIONS = ["run >= 1", "run >= 2", "run == 3", "run % 2", "run != 2"]
OUT = """
torch.mul({a}.detach(), {b}.detach(), out=torch.empty(0))
torch.sort({a}.detach(), out=(torch.zeros(4, 4), torch.empty(0, dtype=torch.long)))[0]
{a}.detach().reshape(16).clone().resize_(2, 4)
torch.empty(0).set_({a}.detach())
{a}.detach().sin().requires_grad_()
"""
ASIDES = """
torch.manual_seed({n})
generator.manual_seed({n})
in_thread(torch.rand, 3)
show(torch.rand(2))
show({a})
show(hooks_in_force())
"""
DIFFERENTIATE = """
backward(loss, retain_graph=True)
backward(loss, inputs=[p{k}], retain_graph=True)
backward({a}.sum(), retain_graph=True)
show(grad(loss, params, retain_graph=True))
show(grad(loss, [{a}], retain_graph=True))
loss = loss + sum(g.tanh().sum() for g in grad(loss, params, create_graph=True))
"""
CONSUMERS = """
loss = loss + ({a} * p{k}).sum()
loss = loss + ({a} * bias.sum()).sin().sum()
loss = loss + F.linear(p{k}, {a}).sum()
loss = loss + product({a}, p{k}).sum()
loss = loss + ({a} * {b}).sum()
"""
SCOPES = [
    *["scope()"] * 8,
    *['scope(keep="expensive")'] * 2,
    "scope(verify=True)",
    'scope(keep="expensive", verify=True, name="both")',
    "scope(keep=[aten.mul.Tensor, aten.sin, aten.add_])",
    "scope(keep=lambda op, *args, **kwargs: len(str(op)) % 2 == 0)",
    "scope(enabled=False)",
]
SETTINGS = [
    *['torch.autocast("cpu", dtype=torch.bfloat16)'] * 3,
    'torch.autocast("cpu", enabled=False)',
    *["torch.no_grad()"] * 2,
    "torch.enable_grad()",
    "torch.inference_mode()",
    "default_dtype(torch.float64)",
    "torch.random.fork_rng(devices=[])",
]
VARIABLE = re.compile(r"\bv\d+\b")


@dataclass(frozen=True)
class Statement:
    """A line, or a block: a first line, an indented body and the lines that follow it."""

    text: str
    body: tuple = ()
    after: tuple = ()
    writes: bool = False


def flatten(statements, depth=1):
    for statement in statements:
        yield depth, statement
        if statement.text.endswith(":"):
            yield from flatten(statement.body or [Statement("pass")], depth + 1)
        yield from flatten(statement.after, depth)


def render(statements):
    lines = ["    " * depth + statement.text for depth, statement in flatten(statements or [Statement("pass")])]
    return "\n".join(["def program():", *lines, ""])


def substitute(statements, old, new):
    """Return `statements` with the statements `new` in place of the statement `old`."""
    result = []
    for statement in statements:
        if statement is old:
            result += new
        else:
            result.append(
                replace(statement, body=substitute(statement.body, old, new)) if statement.body else statement
            )
    return tuple(result)


class Writer:
    def __init__(self, rng):
        self.rng = rng
        self.names = World(no_scope).names
        self.live = []
        self.count = 0
        self.hooks = self.checkpoints = 0
        # Each program leaves out some kinds of statement, so that the remaining kinds are combined more often.
        kinds = {
            self.view: 4,
            self.effect: 2,
            self.write: 5,
            self.unseen: 1,
            self.branch: 2,
            self.aside: 1,
            self.delete: 2,
            self.differentiate: 0.7,
            self.setting: 1.5,
            self.offload: 0.7,
            self.checkpoint: 0.5,
            self.exception: 0.2,
        }
        self.kinds = {kind.__name__: weight for kind, weight in kinds.items() if rng.random() < 0.6}
        self.kinds |= {"compute": 8, "consume": 3, "scope": 2}

    def program(self):
        statements = []
        for step in range(self.rng.choice([1, 1, 1, 2])):
            if step and self.rng.random() < 0.7:
                statements.append(Statement("p0.detach().mul_(0.9)", writes=True))
            statements += self.attempt("loss = p0.sum()")
            statements += self.block(self.rng.randint(0, 3), 0) + self.scope(0) + self.block(self.rng.randint(1, 7), 0)
            for name in self.live[-4:]:
                statements += self.attempt(self.fill(self.pick(CONSUMERS), a=name))
            for name in list(self.live):
                if self.rng.random() < 0.85:
                    statements += self.delete(0, name)
            statements.append(Statement(self.rng.choice(["backward(loss)"] * 5 + ["in_thread(backward, loss)"])))
            statements.append(Statement(f"show({', '.join(['loss', *self.live])})"))
            self.live = [name for name in self.live if not self.names[name].requires_grad]
        return tuple(statements)

    def block(self, length, depth):
        kinds = dict(self.kinds)
        if self.checkpoints:
            kinds = {kind: kinds[kind] for kind in ("compute", "view", "scope", "checkpoint") if kind in kinds}
        if depth > 2:
            kinds = {"compute": 1}
        statements = []
        for kind in self.rng.choices(list(kinds), list(kinds.values()), k=length):
            # Try up to three times, because many random statements do not fit the current shapes and dtypes.
            statements += getattr(self, kind)(depth) or getattr(self, kind)(depth) or getattr(self, kind)(depth)
        return statements

    def pick(self, table):
        return self.rng.choice(table.strip().splitlines())

    def operand(self):
        if self.live and self.rng.random() < 0.75:
            return self.live[-1 - min(int(self.rng.expovariate(0.5)), len(self.live) - 1)]
        return self.rng.choice(["p0", "p1", "p2", "p1", "data", *([] if self.checkpoints else ["buffer"])])

    def fill(self, template, **given):
        drawn = {key: self.operand() for key in "abc"}
        return template.format(**drawn | given, n=self.rng.randrange(4), k=self.rng.randrange(3))

    def attempt(self, text, writes=False):
        if ".view(torch." in text and torch.is_inference_mode_enabled():
            return []  # On torch 2.4, a dtype view in inference mode raises under any dispatch mode.
        try:
            exec(text, self.names)
        except (RuntimeError, IndexError, ValueError, TypeError):
            return []
        return [Statement(text, writes=writes)]

    def assign(self, expression):
        self.count += 1
        name = f"v{self.count}"
        statements = self.attempt(f"{name} = watch({expression})")
        if not statements:
            return []
        value = self.names[name].detach()
        # NaN and infinity would spread, and hide differences.
        if not 0 < value.numel() <= 64 or (value.is_floating_point() and not value.abs().max() < 1e4):
            return []
        self.live.append(name)
        return statements

    def within(self, manager, depth, least=1):
        with eval(manager, self.names):
            body = self.block(self.rng.randint(least, 6), depth + 1)
        return [Statement(f"with {manager}:", tuple(body))]

    def compute(self, depth):
        return self.assign(self.fill(self.pick(PURE + ("" if "differentiate" in self.kinds else PRODUCT))))

    def view(self, depth):
        return self.assign(self.fill(self.pick(VIEWS)))

    def effect(self, depth):
        return self.assign(self.fill(self.pick(EFFECTS + OUT.lstrip() + ("" if self.hooks else RRELU))))

    def write(self, depth):
        return self.attempt(self.fill(self.pick(WRITES)), writes=True)

    def unseen(self, depth):
        return self.attempt(self.fill(self.pick(UNSEEN)), writes=True)

    def branch(self, depth):
        """Generate an `if` block that only some runs enter. It defines no variable, as other runs would lack it."""
        body = []
        for kind in self.rng.choices(["write", "unseen", "consume", "replace"], [3, 1, 2, 3], k=self.rng.randint(1, 2)):
            body += getattr(self, kind)(depth)
        return [Statement(f"if {self.rng.choice(CONDITIONS)}:", tuple(body))] if body else []

    def replace(self, depth):
        name = self.rng.choice(self.live) if self.live else None
        return self.attempt(f"{name} = watch({name}.{self.rng.choice(['sin()', 'mul(2)', 'clone()'])})") if name else []

    def aside(self, depth):
        return self.attempt(self.fill(self.pick(ASIDES)))

    def consume(self, depth):
        return self.attempt(self.fill(self.pick(CONSUMERS)))

    def differentiate(self, depth):
        return self.attempt(self.fill(self.pick(DIFFERENTIATE)))

    def delete(self, depth, name=None):
        if not self.live:
            return []
        name = name or self.rng.choice(self.live)
        self.live.remove(name)
        return [Statement(f"del {name}")]

    def scope(self, depth):
        return self.within(self.rng.choice(SCOPES), depth, least=2)

    def setting(self, depth):
        return self.within(self.rng.choice(SETTINGS), depth)

    def offload(self, depth):
        self.count += 1
        self.hooks += 1
        statements = self.within(f"offload({self.count})", depth)
        self.hooks -= 1
        return statements

    def exception(self, depth):
        (block,) = self.scope(depth)
        return [
            Statement(
                block.text.replace("with", "with suppress(KeyError),"), (*block.body, Statement("raise KeyError"))
            )
        ]

    def checkpoint(self, depth):
        outer = list(self.live)
        self.checkpoints += 1
        body = self.block(self.rng.randint(1, 4), depth + 1)
        self.checkpoints -= 1
        result, self.live = self.live[-1:], outer
        if not result or result[0] in outer:
            return []
        arguments = ", ".join(sorted(set(VARIABLE.findall(render(body))) & set(outer)))
        function = f"block{result[0][1:]}"
        call = f"checkpoint({function}, {arguments}{', ' if arguments else ''}use_reentrant=False)"
        self.live.append(result[0])
        after = Statement(f"{result[0]} = watch({call})"), Statement(f"del {function}")
        return [Statement(f"def {function}({arguments}):", (*body, Statement(f"return {result[0]}")), after)]


def generate(seed):
    """Generate the program for `seed`.

    If the program fails on plain autograd, in-place writes are usually removed until it passes. About one program in
    ten is left to fail, so that errors are compared too.
    """
    rng = random.Random(seed)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        statements = Writer(rng).program()
    while rng.random() < 0.9:
        outcome = run(render(statements), no_scope, 3)
        writes = [statement for _, statement in flatten(statements) if statement.writes]
        if not (outcome.error and writes):
            break
        statements = substitute(statements, rng.choice(writes), [])
    return statements
