"""Removes statements, and the branches of an ``if`` that never run.

The functions add their edits to a `Draft`, which collects the edits of one fix.
"""

import ast
import re
from collections.abc import Iterator, Sequence

from .._source.scopes import DEFINITIONS, Function, blocks, last_name, own_bindings, start, statements_in
from .edits import Draft, NoFix, Position

_ELSE = re.compile(r"\s*(else|elif)\b")
#: The kinds of statement that a fix may remove.
_REMOVABLE = (ast.If, ast.Assert, ast.Import, ast.ImportFrom, ast.Assign, ast.Expr)


def settle_if(draft: Draft, node: ast.If, holds: bool) -> None:
    """Reduce the ``if`` statement `node` to the branch that runs, given that its condition always equals `holds`."""
    draft.claim(node.lineno, node.end_lineno)
    forget(draft, node, [node.test, *(node.orelse if holds else node.body)])
    _note_flags(draft, node)
    body_end = _clause_end(draft, node.body, node.lineno)
    after = range(body_end + 1, node.orelse[0].lineno + 1) if node.orelse else ()
    else_line = next((line for line in after if _ELSE.match(draft.lines[line - 1])), None)
    if not draft.begins_its_line(node) or (node.orelse and not else_line):
        raise NoFix
    if holds:
        if else_line:
            draft.delete_lines(_after_last_filled(draft, else_line), _clause_end(draft, node.orelse, node.lineno))
        if _is_elif(draft, node):
            draft.rewrite(draft.start(node), _colon(draft, draft.end(node.test)), "else")
        else:
            _unwrap(draft, node, node.body, draft.start(node), draft.end(node.test))
    elif not else_line:
        if _is_elif(draft, node):
            draft.delete_lines(_after_last_filled(draft, node.lineno), body_end)
        else:
            remove_statement(draft, node)
    else:
        filled = next(line for line in after if draft.lines[line - 1].strip())
        draft.delete_lines(node.lineno, filled - 1)
        keyword = (else_line, len(draft.indent(else_line)))
        keyword_end = (else_line, keyword[1] + len("else"))
        if _is_elif(draft, node):
            return
        if _is_elif(draft, node.orelse[0]):
            draft.replace(keyword, keyword_end, "if")
        else:
            _unwrap(draft, node, node.orelse, keyword, keyword_end)


def remove_statement(draft: Draft, node: ast.stmt) -> None:
    parent, block = _block_of(draft, node)
    index = block.index(node)
    _keep_docstring(parent, block, index, block[index + 1 :])
    if isinstance(parent, ast.Module) and (cell := draft.module.text.origin(node.lineno).cell):
        # Keep the statement if the notebook may need it. A notebook displays the value of a cell's last expression, and
        # a magic such as %%time needs at least one statement in its cell.
        is_alone = [draft.module.text.origin(each.lineno).cell for each in block].count(cell) == 1
        has_magic = any(at.cell == cell and at.written.startswith("%%") for at in draft.module.text.origins)
        if isinstance(node, ast.Expr) or (is_alone and has_magic):
            raise NoFix
    if not isinstance(parent, ast.Module) and all(isinstance(each, _REMOVABLE) for each in block):
        # Allow one removal from this block in each round. Several together could leave the block empty.
        draft.claim(block[0].lineno, block[0].lineno)
    last = _clause_end(draft, [node], node.lineno) if isinstance(node, ast.If) else draft.end(node)[0]
    rest = draft.lines[draft.end(node)[0] - 1][draft.end(node)[1] :].strip()
    has_own_lines = draft.begins_its_line(node) and (not rest or rest.startswith("#"))
    if not has_own_lines or (len(block) == 1 and not isinstance(parent, ast.Module)):
        draft.replace(draft.start(node), draft.end(node), "pass")
        return
    # The blank lines above and below the removed statement would merge into one gap. Keep only the larger gap.
    above = node.lineno - _after_last_filled(draft, node.lineno)
    below = next((n for n, line in enumerate(draft.lines[last:]) if line.strip()), None)
    if below is None or draft.module.text.origins:
        draft.delete_lines(node.lineno - (0 if draft.module.text.origins else above), last)
    else:
        opens_block = index == 0 and (node.lineno == 1 or draft.lines[node.lineno - 2].endswith(":"))
        draft.delete_lines(node.lineno, last + (below if opens_block else min(above, below)))


def forget(draft: Draft, place: ast.stmt | ast.expr, gone: Sequence[ast.stmt | ast.expr]) -> None:
    """Prepare to delete the nodes `gone` at `place`: raise `NoFix` or mark the fix unsafe if they still matter.

    Code that never runs can still change a function's meaning, as ``yield``, ``global`` and assignments do.
    """
    scope = draft.module.scope_at(start(place))
    parts = [part for node in gone for part in _in_same_scope(node)]
    if any(isinstance(part, (ast.Global, ast.Nonlocal)) for part in parts):
        raise NoFix
    for part in (part for node in gone if node is not getattr(place, "test", None) for part in ast.walk(node)):
        written = last_name(part) or getattr(part, "module", None) or getattr(part, "name", None) or ""
        draft.mentions.update(written.split("."))
    if not isinstance(scope.node, Function):
        return
    bound = {name for part in parts for name in _bound_by(part)}
    yields = any(isinstance(part, (ast.Yield, ast.YieldFrom)) for part in parts)
    if not (bound or yields):
        return
    draft.claim(scope.node.lineno, scope.node.lineno)
    removed = {part for node in gone for part in ast.walk(node)}
    staying = [part for node in scope.node.body for part in _in_same_scope(node) if part not in removed]
    if yields and not any(isinstance(part, (ast.Yield, ast.YieldFrom)) for part in staying):
        raise NoFix
    bound -= {name for part in staying for name in _bound_by(part)} | scope.parameters.keys()
    for part in ast.walk(scope.node) if bound else ():
        if isinstance(part, ast.Nonlocal) and bound.intersection(part.names):
            raise NoFix
        if isinstance(part, ast.Name) and part.id in bound and part not in removed:
            draft.risks(f"only the dead code sets `{part.id}`, which would no longer be a local variable")


def _in_same_scope(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    if not isinstance(node, (*DEFINITIONS, ast.Lambda)):
        for child in ast.iter_child_nodes(node):
            if not (isinstance(node, ast.comprehension) and child is node.target):
                yield from _in_same_scope(child)


def _bound_by(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
        yield node.id
    elif isinstance(node, (ast.Import, ast.ImportFrom)):
        yield from own_bindings(node)
    elif isinstance(node, (*DEFINITIONS, ast.ExceptHandler, ast.MatchAs, ast.MatchStar)) and node.name:
        yield node.name


def _note_flags(draft: Draft, node: ast.If) -> None:
    """Add to `draft.settles` each variable that `node` sets to True or False, and the function if it returns one."""
    for inner in statements_in([node]):
        value = getattr(inner, "value", None)
        if isinstance(value, ast.Constant) and isinstance(value.value, bool):
            note_flag(draft, inner)


def note_flag(draft: Draft, statement: ast.stmt) -> None:
    home = draft.module.scope_at(start(statement)).node
    if isinstance(home, Function) and isinstance(statement, ast.Return):
        draft.settles.add(home.name)
    for name in own_bindings(statement):
        draft.settles.add(name.rpartition(".")[2])
        if isinstance(home, Function) and "." not in name:
            draft.local.add(name)


def _is_elif(draft: Draft, node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and draft.lines[node.lineno - 1].startswith("elif", draft.start(node)[1])


def _block_of(draft: Draft, node: ast.stmt) -> tuple[ast.AST, list[ast.stmt]]:
    parent = next(each for each in draft.ancestors(node) if isinstance(each, (ast.stmt, ast.Module)))
    candidates = [parent.body] if isinstance(parent, ast.Module) else blocks(parent)
    return parent, next(block for block in candidates if node in block)


def _keep_docstring(parent: ast.AST, block: list[ast.stmt], index: int, following: Sequence[ast.stmt]) -> None:
    """Raise `NoFix` if removing ``block[index]`` would turn a string after it into the docstring of `parent`."""
    if isinstance(parent, (*DEFINITIONS, ast.Module)) and all(isinstance(each, _REMOVABLE) for each in block[:index]):
        has_one = _is_string(block[0])
        if following and _is_string(following[0]) and not has_one:
            raise NoFix


def _is_string(node: ast.stmt) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) and isinstance(node.value.value, str)


def _after_last_filled(draft: Draft, line: int) -> int:
    """Return the number of the first blank line in the gap directly above `line`, or `line` if there is no gap."""
    while line > 1 and not draft.lines[line - 2].strip():
        line -= 1
    return line


def _clause_end(draft: Draft, body: Sequence[ast.stmt], header: int) -> int:
    """Return the last line of `body`, including trailing comments that are indented more than the line `header`."""
    last, depth = draft.end(body[-1])[0], len(draft.indent(header))
    for line in range(last + 1, len(draft.lines) + 1):
        if text := draft.lines[line - 1].strip():
            if not text.startswith("#") or len(draft.indent(line)) <= depth:
                break
            last = line
    return last


def _colon(draft: Draft, after: Position) -> Position:
    """Return the position of the colon that ends an ``if`` or ``else`` header, searching from `after`."""
    line, column = after
    while (found := draft.lines[line - 1][column:].partition("#")[0].find(":")) < 0:
        line, column = line + 1, 0
    return line, column + found


def _unwrap(draft: Draft, node: ast.If, body: list[ast.stmt], keyword: Position, header_end: Position) -> None:
    """Replace the ``if`` statement `node` with its branch `body`. Comments in the header move to their own lines."""
    parent, block = _block_of(draft, node)
    index = block.index(node)
    _keep_docstring(parent, block, index, body)
    colon, outer = _colon(draft, header_end), draft.indent(node.lineno)
    if body[0].lineno == colon[0]:
        draft.rewrite(keyword, draft.start(body[0]))
    elif draft.lines[colon[0] - 1].endswith("\\"):
        raise NoFix
    else:
        header = (keyword[0], 0), (colon[0] + 1, 0)
        filled = next(line for line in range(colon[0] + 1, body[0].lineno + 1) if draft.lines[line - 1].strip())
        draft.replace(header[0], (filled, 0), "".join(f"{outer}{comment}\n" for comment in draft.comments(*header)))
        inner, in_strings = draft.indent(start(body[0])[0]), _lines_in_strings(draft, body)
        for line in range(filled, _clause_end(draft, body, node.lineno) + 1):
            if draft.lines[line - 1].startswith(inner) and line not in in_strings:
                draft.replace((line, 0), (line, len(inner)), outer)
    tail = block[index + 1 :]
    if tail and _always_leaves(body) and isinstance(draft.module.scope_at(start(node)).node, Function):
        forget(draft, node, [*(node.orelse if body is node.body else node.body), *tail])
        draft.delete_lines(_clause_end(draft, [node], node.lineno) + 1, draft.end(tail[-1])[0])
        for statement in statements_in(tail):
            if isinstance(statement, ast.Return) and isinstance(getattr(statement.value, "value", None), bool):
                note_flag(draft, statement)


def _lines_in_strings(draft: Draft, body: Sequence[ast.stmt]) -> set[int]:
    """Return the lines of `body` that may start inside a multi-line string, and so must not be dedented."""
    lines: set[int] = set()
    for node in (part for statement in body for part in ast.walk(statement)):
        if isinstance(node, (ast.Constant, ast.JoinedStr)) and node.end_lineno != node.lineno:
            last = node.end_lineno or node.lineno
            if re.search(r"'''|\"\"\"|\\\n|\{[^}\n]*\n", "\n".join(draft.lines[node.lineno - 1 : last])):
                lines.update(range(node.lineno + 1, last + 1))
    return lines


def _always_leaves(body: Sequence[ast.stmt]) -> bool:
    last = body[-1] if body else None
    if isinstance(last, ast.If):
        return _always_leaves(last.body) and _always_leaves(last.orelse)
    return isinstance(last, (ast.Return, ast.Raise, ast.Continue, ast.Break))
