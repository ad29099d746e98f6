"""Finds the nodes around an expression, since Python's syntax trees have no links from a child to its parent."""

import ast

from .scopes import Module


def parents_of(node: ast.AST, statement: ast.stmt, module: Module) -> list[ast.AST]:
    """Return the ancestors of the expression `node`, from its parent up to `statement`."""
    steps, found = steps_in(statement, module), []
    while node in steps:
        found.append(node := steps[node][1])
    return found


def steps_in(statement: ast.stmt, module: Module) -> dict[ast.AST, tuple[ast.AST, ast.AST]]:
    """Map each expression in `statement` to two nodes: the one that Python passes just before it, and its parent.

    The two are the same, except that a later operand of ``and`` or ``or`` comes after the previous operand.
    """
    if ("steps", statement) not in module.cache:
        found = module.cache["steps", statement] = {}
        pending: list[ast.AST] = [statement]
        while pending:
            earlier = parent = pending.pop()
            for child in parent.values if isinstance(parent, ast.BoolOp) else ast.iter_child_nodes(parent):
                if not isinstance(child, (ast.stmt, ast.expr_context)):
                    found[child] = earlier, parent
                    earlier = child if isinstance(parent, ast.BoolOp) else parent
                    pending.append(child)
    steps: dict[ast.AST, tuple[ast.AST, ast.AST]] = module.cache["steps", statement]
    return steps
