"""missing-argument: a call with a keyword that a supported release lacks, or with too many positional arguments.

A `Sheet` holds what a rule may ask about the file being checked, and collects the findings.
"""

import ast
import difflib

from .._data.api import Api, Name, dotted
from .._data.calls import Rejection, most_positional, rejected_arguments
from .._source.scopes import Module, index_of, start, statements_in
from .._uses.records import Use, shape_of
from .sheet import Located, Sheet
from .wording import lifetime, remedy

RULE = "missing-argument"


def check(use: Use, sheet: Sheet) -> None:
    if not (use.call and use.is_evaluated):
        return
    name = use.callee
    for rejection in rejected_arguments(sheet.api, name, shape_of(use.call)):
        argument, parameter, has, rejects = rejection
        keywords = (keyword for keyword in use.call.keywords if keyword.arg == argument)
        node: Located = use.call.args[argument] if isinstance(argument, int) else next(keywords)
        failing, unchecked, reason = sheet.failing(use, rejects, has, "TypeError", parameter)
        if failing and has and _is_passed_the_answer(use.call, parameter, sheet.module):
            failing, unchecked = 0, failing | unchecked
            reason = f"this file tests for `{parameter}`, and the flag that its function is given may hold the answer"
        label = f"{dotted(name)}({parameter}=)" if parameter else f"{dotted(name)}()"
        sheet.add_unchecked(node, RULE, label, unchecked, reason)
        sheet.add_need(node, RULE, label, failing, has)
        if failing := failing & sheet.supported:
            sheet.add(node, RULE, dotted(name), failing, *_words(sheet.api, name, rejection, failing))


def _is_passed_the_answer(call: ast.Call, keyword: str, module: Module) -> bool:
    """Return whether a parameter of the enclosing function may tell it if torch accepts `keyword`.

    That is assumed if `call` is under ``if some_parameter:``, and the file has a test like ``"keyword" in ...``.
    """
    asks = (node.left for node in module.nodes_near(keyword) if isinstance(node, ast.Compare))
    if not any(isinstance(node, ast.Constant) and node.value == keyword for node in asks):
        return False
    function = module.scope_at(start(call))
    return any(
        isinstance(node, ast.If)
        and isinstance(node.test, ast.Name)
        and node.test.id in function.parameters
        and index_of(node.body, start(call)) is not None
        for node in statements_in(function.node.body)
    )


def _words(api: Api, name: Name, rejection: Rejection, failing: int) -> tuple[str, str]:
    """Return the message and the advice of the finding for a rejected argument."""
    argument, parameter, has, _ = rejection
    by_keyword = api.keyword(name, parameter)[0] if parameter else 0
    if isinstance(argument, int) and (not parameter or failing & by_keyword):
        most = most_positional(api, name, failing)
        message = (
            f"`{dotted(name)}` takes at most {most} positional argument{'s' * (most != 1)} "
            f"on {api.timeline.describe(failing)}, and is given {argument + 1}"
        )
        if not failing & ~by_keyword:
            return message, f"Pass `{parameter}` by keyword."
        return message, remedy(api.timeline, failing, has) if has else "Remove the argument, or pass it by keyword."
    message = f"The argument `{parameter}` of `{dotted(name)}` {lifetime(api, has, failing, name[0])}"
    return message, remedy(api.timeline, failing, has) if has else _for_a_typo(api, name, parameter)


def _for_a_typo(api: Api, name: Name, parameter: str) -> str:
    keywords = {keyword for signature, _ in api.signatures(name) for keyword in signature.keywords}
    near = difflib.get_close_matches(parameter, sorted(keywords), 1)
    return f"Did you mean `{near[0]}`?" if near else "Remove the argument."
