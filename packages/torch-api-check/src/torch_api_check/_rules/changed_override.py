"""changed-override: a method that overrides one of torch's, but lacks a parameter that torch added to it.

A `Sheet` holds what a rule may ask about the file being checked, and collects the findings.
"""

import ast

from .._data.api import dotted
from .._data.calls import Added, added_parameters
from .._guards.doubts import Lack, Question
from .._source.scopes import Function
from .._uses.records import Use
from .sheet import Sheet
from .wording import first_label, release_of

RULE = "changed-override"


def check(override: Use, sheet: Sheet) -> None:
    method, api, name = override.node, sheet.api, override.name
    assert isinstance(method, Function)
    if method.args.kwarg or RULE not in sheet.rules:
        return
    in_torch = {keyword for signature, _ in api.signatures(name) for keyword in signature.keywords}
    lacking = [added for added in added_parameters(api, name) if not _takes(method.args, added, in_torch)]
    wanted = 0
    for added in lacking:
        wanted |= added.has & sheet.supported
    if not (reached := sheet.reaching(override, wanted, Question(Lack.REMOVED)).reached):
        return
    lacking = [added for added in lacking if added.has & reached]
    listed = " and ".join(
        f"`{added.parameter}` in {release_of(api, name[0], first_label(sheet.timeline, added.has))}"
        for added in lacking
    )
    message = f"`{dotted(name)}` gained {listed}, which this override does not take"
    advice = "Add the parameter or `**kwargs`, since torch and other callers may pass it."
    sheet.add(_name_of(method, sheet), RULE, dotted(name), reached, message, advice)


def _takes(given: ast.arguments, added: Added, in_torch: set[str]) -> bool:
    """Return whether an override with the parameters `given` accepts the parameter `added`, which torch added.

    It may accept it by name, through ``*args``, or at the same position under a name that is not in `in_torch`.
    """
    by_position = [argument.arg for argument in (*given.posonlyargs, *given.args)][1:]
    if added.parameter in (*by_position, *(argument.arg for argument in given.kwonlyargs)):
        return True
    if added.position is None:
        return False
    return by_position[added.position] not in in_torch if added.position < len(by_position) else bool(given.vararg)


def _name_of(method: Function, sheet: Sheet) -> ast.expr:
    """Return a node that spans only the name of `method`, so that the finding points at that name."""
    line = sheet.module.text.lines[method.lineno - 1].encode(errors="replace")
    word = method.name.encode()
    first = max(line.find(word, line.index(b"def", method.col_offset) + len("def")), method.col_offset)
    last = min(first + len(word), len(line))
    return ast.Name(method.name, lineno=method.lineno, col_offset=first, end_lineno=method.lineno, end_col_offset=last)
