"""Replaces a deprecated or moved torch name with its successor.

tests/upstream/test_api_fixes.py runs the old and the new form of each item in `REPLACEMENTS` on real torch. The edits
go into a `Draft`, which collects the edits of one fix.
"""

import ast
import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from .._data.api import Api, Name, dotted
from .._evaluation.strict import is_patched_anywhere
from .._names.meanings import Foreign, TorchName
from .._names.resolver import Import, Resolver
from .._source.scopes import Scope, is_shadowed, own_bindings, start
from .edits import Draft, Located, NoFix


class Replacement(NamedTuple):
    name: str
    device: str = ""
    """The device, such as "cuda", to insert as the first argument of the new call."""
    parameters: tuple[tuple[str, str], ...] = ()
    """The old parameters in order, if the new order differs. Each comes with its old default if that changed."""
    keyword: str = ""
    """A keyword argument to add to the call. If the old name is a bare decorator, the call is added too."""
    is_called: bool = False
    """True if the old name is a value and the new name is a function that returns it, so ``()`` must be added."""


def _autocast(device: str, dtype: str) -> Replacement:
    # Pass the old defaults explicitly. `torch.amp.autocast` would otherwise inherit `dtype` and `cache_enabled` from an
    # enclosing autocast.
    parameters = (("enabled", ""), ("dtype", f"torch.{dtype}"), ("cache_enabled", "True"))
    return Replacement("torch.amp.autocast", device, parameters)


_INITIALISERS = (
    "constant", "dirac", "eye", "kaiming_normal", "kaiming_uniform", "normal", "orthogonal", "sparse", "uniform",
    "xavier_normal", "xavier_uniform",
)  # fmt: skip

REPLACEMENTS = {
    "torch.cuda.amp.autocast": _autocast("cuda", "float16"),
    "torch.cpu.amp.autocast": _autocast("cpu", "bfloat16"),
    "torch.cuda.amp.GradScaler": Replacement("torch.amp.GradScaler", "cuda"),
    "torch.cpu.amp.GradScaler": Replacement("torch.amp.GradScaler", "cpu"),
    "torch.cuda.amp.custom_fwd": Replacement("torch.amp.custom_fwd", keyword='device_type="cuda"'),
    "torch.cuda.amp.custom_bwd": Replacement("torch.amp.custom_bwd", keyword='device_type="cuda"'),
    "torch.has_cuda": Replacement("torch.backends.cuda.is_built", is_called=True),
    "torch.has_cudnn": Replacement("torch.backends.cudnn.is_available", is_called=True),
    "torch.has_mkldnn": Replacement("torch.backends.mkldnn.is_available", is_called=True),
    "torch.has_mps": Replacement("torch.backends.mps.is_built", is_called=True),
    "torch.ger": Replacement("torch.outer"),
    "torch.nn.utils.clip_grad_norm": Replacement("torch.nn.utils.clip_grad_norm_"),
    **{f"torch.nn.init.{name}": Replacement(f"torch.nn.init.{name}_") for name in _INITIALISERS},
    "torch.nn.utils.stateless.functional_call": Replacement("torch.func.functional_call"),
    "torch._utils.is_compiling": Replacement("torch.compiler.is_compiling"),
    "torch._six.inf": Replacement("torch.inf"),
    "torch._six.nan": Replacement("torch.nan"),
}


def replace(draft: Draft, node: Located, name: Name, api: Api, supported: int, resolver: Resolver) -> None:
    """Rewrite the use of the old torch `name` at `node` to its replacement.

    If `node` is an import, rewrite all code that reads the imported name, which leaves the import unused.
    """
    row = REPLACEMENTS.get(dotted(name))
    if row is None or api.missing(new := tuple(row.name.split("."))) & supported:
        raise NoFix
    if row.device and _is_tested_for(name[-1], resolver):
        draft.risks(f"the project asks whether an object is a `{name[-1]}`, and the new class is only its base class")
    if is_patched_anywhere(name[-1], resolver):
        draft.risks(f"the project patches `{name[-1]}`, and the new name would get past the patch")
    if row.is_called and set(resolver.project.mentioning("jit")) & set(resolver.project.mentioning("script")):
        draft.risks("the project uses TorchScript, which cannot compile every function of `torch.backends`")
    for read in _reads_of(draft, node) if isinstance(node, ast.alias) else [node]:
        scope = draft.module.scope_at((read.lineno, read.col_offset))
        if not isinstance(read, (ast.Name, ast.Attribute)) or not isinstance(read.ctx, ast.Load):
            raise NoFix
        around = draft.ancestors(read)
        if resolver.expression(read, scope) != TorchName(name):
            raise NoFix
        call = around[0] if isinstance(around[0], ast.Call) and around[0].func is read else None
        keywords = [each.arg for each in call.keywords if each.arg] if call else []
        if any(api.keyword(new, keyword)[1] & supported for keyword in keywords):
            raise NoFix
        _rewrite(draft, read, name, row, call, around, scope, resolver)


def _is_tested_for(cls: str, resolver: Resolver) -> bool:
    project, test = resolver.project, re.compile(rb"is(instance|subclass)\([^:]{0,200}\b%b\b" % cls.encode())
    return any(test.search(project.content(path)) for path in project.mentioning(cls))


def _reads_of(draft: Draft, alias: ast.alias) -> list[ast.expr]:
    module, bound = draft.module, alias.asname or alias.name
    home = module.scope_at((alias.lineno, alias.col_offset))
    nodes = list(module.nodes_near(bound))
    hidden = any(
        bound in (getattr(node, "names", ()) if isinstance(node, (ast.Global, ast.Nonlocal)) else ()) for node in nodes
    )
    named = (node for node in nodes if isinstance(node, ast.Name) and node.id == bound)
    reads: list[ast.expr] = [node for node in named if module.scope_at(start(node)).holder(bound) is home]
    if hidden or not reads or len(home.definitions(bound)) > 1:
        raise NoFix
    return reads


def _rewrite(
    draft: Draft,
    read: ast.Name | ast.Attribute,
    name: Name,
    row: Replacement,
    call: ast.Call | None,
    around: Sequence[ast.AST],
    scope: Scope,
    resolver: Resolver,
) -> None:
    root: ast.expr = read
    while isinstance(root, ast.Attribute):
        root = root.value
    assert isinstance(root, ast.Name)
    home = scope.holder(root.id)
    imports = home.definitions(root.id) if home else []
    if not imports or not all(isinstance(each, Import) for each in imports) or is_shadowed(root.id, around):
        raise NoFix
    suffix = "()" if row.is_called else ""
    if call and (row.device or row.keyword):
        _arguments(draft, call, row)
    elif row.keyword and read in getattr(around[0], "decorator_list", ()):
        suffix = f"({row.keyword})"
    elif row.keyword or (row.device and not _is_annotation(read, around)):
        raise NoFix
    module, _, member = row.name.rpartition(".")
    end = draft.end(read)
    if isinstance(read, ast.Attribute) and module == dotted(name[:-1]):
        draft.replace((end[0], end[1] - len(read.attr)), end, member + suffix)
        return
    if root.id != "torch" or resolver.name("torch", scope) != TorchName(("torch",)):
        need_torch(draft, read, scope, resolver, imports[0] if len(imports) == 1 else None)
    draft.rewrite(draft.start(read), end, row.name + suffix)


def need_torch(draft: Draft, node: ast.expr, scope: Scope, resolver: Resolver, beside: ast.stmt | None) -> None:
    """Make sure that the name ``torch`` refers to the torch package at `node`.

    If necessary, insert ``import torch`` above the import statement `beside`.
    """
    meaning, home = resolver.name("torch", scope), scope.holder("torch")
    if is_shadowed("torch", draft.ancestors(node)):
        raise NoFix
    if meaning == TorchName(("torch",)) and home:
        for each in home.definitions("torch"):
            block = draft.ancestors(each)[0]
            is_in_force = block is home.node or (beside is not None and block is draft.ancestors(beside)[0])
            if (
                is_in_force
                and isinstance(each, ast.Import)
                and "torch" in own_bindings(each)
                and start(each) < start(node)
            ):
                return
    elif meaning != Foreign("torch"):
        raise NoFix
    if beside is None or not draft.begins_its_line(beside):
        raise NoFix
    importer = draft.module.scope_at(start(beside))
    if isinstance(importer.node, ast.ClassDef) or home not in (None, importer):
        raise NoFix
    draft.insert_line(beside.lineno, f"{draft.indent(beside.lineno)}import torch")


def _is_annotation(node: ast.AST, around: Sequence[ast.AST]) -> bool:
    pairs = zip([node, *around], around, strict=False)
    return any(inner in (getattr(outer, "annotation", None), getattr(outer, "returns", None)) for inner, outer in pairs)


def _arguments(draft: Draft, call: ast.Call, row: Replacement) -> None:
    given: list[Located] = sorted([*call.args, *call.keywords], key=draft.start)
    names = {keyword.arg for keyword in call.keywords}
    draft.claim(call.lineno, call.end_lineno)
    closing = (draft.end(call)[0], draft.end(call)[1] - 1)
    opening = draft.around(r"\(", draft.end(call.func), draft.start(given[0]) if given else closing)[1]
    # Locate the arguments by their commas, since a node's position excludes the parentheses around it. Give up on a
    # generator expression, which may share the call's parentheses, and on a last argument in parentheses.
    gaps = [draft.around(",", draft.end(a), draft.start(b)) for a, b in itertools.pairwise(given)]
    starts = [opening, *(gap[1] for gap in gaps)]
    if given and (isinstance(given[0], ast.GeneratorExp) or ")" in draft.text(draft.end(given[-1]), closing)):
        raise NoFix
    added = [row.keyword] if row.keyword else []
    labels = [""] * len(given)
    if row.parameters:
        if (
            None in names
            or any(isinstance(each, ast.Starred) for each in call.args)
            or len(call.args) > len(row.parameters)
        ):
            raise NoFix
        labels[: len(call.args)] = [f"{name}=" for name, _ in row.parameters[: len(call.args)]]
        left_out = row.parameters[len(call.args) :]
        added += [f"{name}={default}" for name, default in left_out if default and name not in names]
    first = [f'"{row.device}"'] if row.device else []
    if not given:
        draft.replace(closing, closing, ", ".join(first + added))
        return
    has_own_line = opening[0] > draft.end(call.func)[0]
    comma = f",\n{draft.indent(opening[0])}" if has_own_line else ", "
    labels[0] = comma.join([*first, labels[0]])
    for position, label in zip(starts, labels, strict=True):
        if label:
            draft.replace(position, position, label)
    if added:
        draft.replace(draft.end(given[-1]), draft.end(given[-1]), comma.join(["", *added]))
