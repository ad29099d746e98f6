"""Generated programs do the same before and after --fix, on each torch in range. A stand-in plays those versions."""

import builtins
import random
import re
import types

from torch_api_check import check
from torch_api_check._evaluation.values import TorchVersion

SEEDS = [0, 2, 5]
"""Each takes seconds. Try many more after a change to the fixes."""
RANGE = ">=2.8"
VERSIONS = ["2.8.0", "2.9.1+cpu", "2.10.0+cu128", "2.16.0"]
HEADER = """\
import os
import torch
from packaging import version

NEW = torch.__version__ >= "2.5"
OLD = version.parse(torch.__version__) < version.parse("2.1")
LATER = torch.__version__ >= "2.10"
switched = torch.__version__ >= "2.5"

def at_least(wanted):
    return version.parse(torch.__version__) >= version.parse(wanted)

def noisy():
    log("asked")
    return torch.__version__ >= "2.5"

class Switch:
    def flip(self):
        global switched
        switched = not switched

"""
CHECKS = [
    "NEW", "OLD", "LATER", "at_least('2.3')", "at_least('2.9')", "torch.__version__ >= '2.8'",
    "torch.__version__ < '2.10'", "hasattr(torch, 'compile')", "int(torch.__version__.split('.')[0]) < 2", "noisy()",
    "torch.__version__ < '2.8'", "switched", "flag", "version.parse(torch.__version__).release < (2, 4)",
]  # fmt: skip
OTHERS = ["a", "b", "x", "a is None", "log(a)", "log(0)", "b == 2", "os.sep", "0", "'s'"]


class Writer:
    """Writes one function, in the many layouts that people use."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.step = self.random.choice(["    ", "  ", "\t"])
        self.count = 0

    def mark(self):
        self.count += 1
        return self.count

    def expression(self, depth=0):
        kind = self.random.random() if depth < 3 else 0
        if kind < 0.45:
            return self.random.choice(self.random.choice([CHECKS, CHECKS, OTHERS]))
        first, second, third = (self.operand(depth + 1) for _ in range(3))
        if kind < 0.55:
            return f"not {first}"
        if kind < 0.65:
            return f"{first} if {second} else {third}"
        word = self.random.choice(["and", "or"])
        if kind < 0.75:
            return f"(\n  {first}  # kept {self.mark()}\n  {word} {second}\n)"
        space = self.random.choice([" ", " ", " \\\n "])
        return f"{space}{word} ".join([first, second, third][: self.random.choice([2, 2, 3])])

    def operand(self, depth):
        text = self.expression(depth)
        return text if text in CHECKS + OTHERS and self.random.random() < 0.8 else f"({text})"

    def simple(self, in_loop):
        choices = [
            f"log({self.mark()})",
            f"log({self.mark()}); log(x)",
            f"log({self.expression()})",
            f"x = {self.expression()}",
            f"flag = {self.expression(2)}",
            f"return {self.expression()}",
            f"assert {self.expression()}",
            'log("""one\n        two\n\tthree""")',
            self.random.choice(["y = 1", "log(y)", "yield 1", "Switch().flip()", "raise KeyError", "'text'"]),
            self.random.choice(["log([flag for flag in (0, 1) if flag])", "log((lambda NEW: 1 if NEW else 2)(0))"]),
        ]
        return self.random.choice(choices + ["continue", "break"] * in_loop)

    def clause(self, header, indent, depth, in_loop):
        if self.random.random() < 0.15:
            return f"{indent}{header}: {self.simple(in_loop)}\n"
        comment = "  # remark" * (self.random.random() < 0.2)
        return f"{indent}{header}:{comment}\n{self.block(indent + self.step, depth + 1, in_loop)}"

    def statement(self, indent, depth, in_loop):
        kind = self.random.random() if depth < 3 else 1
        if kind < 0.45:
            elifs = [f"elif {self.expression()}" for _ in range(self.random.choice([0, 0, 1, 2]))]
            headers = [f"if {self.expression()}", *elifs, *["else"] * self.random.randrange(2)]
        elif kind < 0.52:
            headers, in_loop = ["for _ in range(2)"], True
        elif kind < 0.58:
            headers = ["try", "except KeyError"]
        else:
            return f"{indent}{self.simple(in_loop)}\n"
        return "".join(self.clause(header, indent, depth, in_loop) for header in headers)

    def block(self, indent, depth, in_loop):
        gaps = ["", "", "", "\n", f"{indent}# note\n"]
        count = self.random.choice([1, 1, 2, 3])
        return "".join(self.statement(indent, depth, in_loop) + self.random.choice(gaps) for _ in range(count))

    def function(self, name):
        start = f"def {name}(a, b):\n{self.step}x = b; flag = torch.__version__ >= '2.4'\n"
        return start + self.block(self.step, 0, False) + "\n"


def program(seed):
    text = HEADER + "y = 'global'\n" + "".join(Writer(f"{seed} {index}").function(f"f{index}") for index in range(3))
    return text.replace("\n", "\r\n") if seed % 4 == 0 else text


def behaviour(source):
    """All that each function logs, yields, returns or raises, for each version and some arguments."""
    events, code = [], compile(source, "program", "exec")

    def log(value):
        events.append(repr(value))
        return value

    for version in VERSIONS:
        torch = types.SimpleNamespace(__version__=TorchVersion(version), compile=None)

        def importing(name, *arguments, torch=torch):
            return torch if name == "torch" else __import__(name, *arguments)

        exec(code, names := {"__builtins__": vars(builtins) | {"__import__": importing, "log": log}})
        events += [names[name] for name in ("NEW", "OLD", "LATER")]
        for name in ("f0", "f1", "f2"):
            for arguments in [(0, 0), (1, 2), (None, "b"), ("a", [])]:
                try:
                    result = names[name](*arguments)
                    log((names[name].__doc__, list(result) if isinstance(result, types.GeneratorType) else result))
                except (KeyError, AssertionError, NameError) as error:
                    log(type(error))
    return events


def dead_checks():
    return sum(finding.rule == "dead-check" for finding in check(torch=RANGE).findings)


def test_a_fixed_program_does_the_same(project, cli, tmp_path):
    programs = {tmp_path / f"program{seed}.py": program(seed).encode() for seed in SEEDS}
    project(programs)
    before = dead_checks()
    run = cli("check", "--fix", "--torch", RANGE)
    assert (run.status, run.err) == (0, "")
    for path, old in programs.items():
        new = path.read_bytes()
        assert behaviour(new) == behaviour(old), f"{path.name}:\n{old.decode()}\nbecame\n{new.decode()}"
        assert (b"\r\n" in old) == (not re.search(rb"(?<!\r)\n", new))
    assert dead_checks() < before / 2
    assert cli("check", "--diff", "--torch", RANGE)[:2] == (0, "")


def test_the_comparison_notices_a_change(project, cli, tmp_path):
    """An unsafe fix drops the call that logs."""
    old = HEADER + "def f0(a, b):\n    if noisy():\n        return 1\nf1 = f2 = f0\n"
    project({"program.py": old})
    cli("check", "--fix", "--unsafe-fixes", "--torch", RANGE)
    assert behaviour((tmp_path / "program.py").read_bytes()) != behaviour(old)
