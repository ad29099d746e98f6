"""Notebooks are read as IPython reads them."""

import ast
import json

import pytest

from torch_api_check import check
from torch_api_check._source.notebook import read_notebook


def notebook(*cells):
    kinds = ["markdown" if cell.startswith("# ") else "code" for cell in cells]
    listed = [{"cell_type": kind, "source": cell.splitlines(True)} for kind, cell in zip(kinds, cells, strict=True)]
    return json.dumps({"nbformat": 4, "cells": listed})


# Each has one use of torch.char that runs.
CELLS = [
    "%load_ext x\n!pip install \\\n  torch.char\ntorch.char",
    "x = !ls\ntorch.char",
    "a, b = %sx ls torch.char\ntorch.char",
    "torch.nn?\nx[0]??\n?torch.char\n%time torch.char",
    "%timeit -n 10 -r3 -q torch.char(1)",
    "y = %time torch.char",
    "%time for i in range(2): torch.char",
    "timeit torch.char",
    "%%time\n\ntorch.char",
    "\n%%capture out\n%%time\ntorch.char",
    "%%timeit -n 1 x = torch.char\nx",
    "if x:\n    !ls\n    %time é = torch.char",
    "  x = 1\n  torch.char",
    ">>> x = 1\n>>> torch.char",
    "%matplotlib inline\nx = (5\n% torch.char\n)",
    "!ls\nx = '''\n!not a command?\n'''; torch.char # why?",
    "!echo it's\nx = 1 \\\n  != torch.char",
    "await torch.char",
    "%%writefile -a train.py\nimport torch\ntorch.char",
]


@pytest.mark.parametrize("cell", CELLS)
def test_the_place_of_a_finding(project, cell):
    project({"a.ipynb": notebook("# torch.char", "import torch", "%%bash\ntorch.char (", cell)})
    report = check()
    assert (report.failures, report.unchecked) == ({}, ())
    ((place, name),) = [(finding.place, finding.name) for finding in report.findings]
    line = cell.split("\n")[place.line - 1]
    assert (place.cell, place.source, line[place.column - 1 : place.end_column - 1]) == (4, line, name)


@pytest.mark.parametrize(
    "cell", ["mkdir data", "ls -l", "cd ..", "pip install torch", "ls", "%%writefile a.txt\n(", "f(x)?"]
)
def test_a_cell_without_python(project, cell):
    project({"a.ipynb": notebook("import torch", cell, "torch.char")})
    report = check()
    assert ([finding.place.cell for finding in report.findings], report.unchecked) == ([3], ())


def test_cells_after_one_that_raises_are_checked_but_a_version_check_guards_them(project):
    cells = ["import torch", "assert False", "raise KeyError", "assert torch.__version__ >= '2.5'"]
    project({"a.ipynb": notebook(*cells, "torch.nn.Buffer\ndef f(): torch.accelerator")})
    assert [(finding.name, finding.versions) for finding in check().findings] == [("torch.accelerator", ("2.5",))]


def test_a_written_file_has_its_own_variables(project):
    project({"a.ipynb": notebook("from torch import nn", "%%writefile a.py\nnn = 1", "nn.Buffer")})
    assert [finding.place.cell for finding in check().findings] == [3]


def test_a_cell_that_does_not_parse_costs_that_cell_alone(project, cli):
    project({"a.ipynb": notebook("import torch", "\ndef f(:", "torch.char")})
    run = cli("check", "--show-unchecked")
    assert run.status == 1 and "a.ipynb:cell 3:1:1" in run.out
    assert "unchecked: a.ipynb:cell 2: it does not parse: line 2" in run.out and "Left unchecked: 1 cell." in run.out


@pytest.mark.parametrize("cell", [cell for cell in CELLS if "time" not in cell and "%%" not in cell])
def test_ipython_leaves_the_same_python(tmp_path, cell):
    """IPython turns the argument of a magic such as %time into a string, so those cells cannot be compared."""
    transformer = pytest.importorskip("IPython.core.inputtransformer2").TransformerManager()
    (tmp_path / "a.ipynb").write_text(notebook(cell), encoding="utf-8")

    def uses(source):
        return [node.attr for node in ast.walk(ast.parse(source)) if getattr(node, "attr", "") == "char"]

    assert uses(read_notebook(tmp_path / "a.ipynb").texts[0].source) == uses(transformer.transform_cell(cell)) != []


def test_a_cell_under_an_unknown_magic_is_counted(project):
    project({"a.ipynb": notebook("import torch", "%%px\ntorch.char", "%%html\n<p>", "d['a'] = !ls")})
    assert [item.place.cell for item in check().unchecked] == [2]


def test_a_file_that_two_cells_write(project):
    project({"a.ipynb": notebook("%%writefile a.py\nimport torch", "1", "%%writefile -a a.py\ntorch.char")})
    assert [finding.place.cell for finding in check().findings] == [3]


def test_a_line_under_an_unknown_magic_is_counted_if_it_may_be_python(project):
    cells = ["import torch", "%px torch.char\ntorch.char", "%tensorboard --logdir runs", "%run train.py f(1)"]
    project({"a.ipynb": notebook(*cells)})
    report = check()
    assert [(item.place.cell, item.place.line) for item in (*report.unchecked, *report.findings)] == [(2, 0), (2, 2)]


def test_a_later_cell_may_reuse_the_name_of_an_import(project):
    cells = ["import torch.nn.functional as F", "def f(): return F.char()", "f()", "F = 3", "def g(): F.real"]
    project({"a.ipynb": notebook(*cells)})
    assert [finding.place.cell for finding in check().findings] == [2]
