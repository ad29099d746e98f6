"""missing-argument: a call with a keyword that a supported release lacks, or with too many positional arguments.

A `Sheet` holds what a rule may ask about the file being checked, and collects the findings.
"""

import ast
import difflib

from .._data.api import Api, Name, dotted
from .._data.calls import Rejection, Shape, most_positional, rejected_arguments
from .._guards.callers import Verdict
from .._names.meanings import Meaning, OwnClass, TorchName
from .._source.scopes import Module, Scope, index_of, start, statements_in
from .._uses.keywords import unpacked_keywords
from .._uses.lookups import ADDS_NO_METHODS, lacks_a_constructor
from .._uses.records import Use, shape_of
from .sheet import Located, Sheet
from .wording import lifetime, remedy

RULE = "missing-argument"


def check(use: Use, sheet: Sheet) -> None:
    if not (use.call and use.is_evaluated):
        return
    name, shape = use.callee, shape_of(use.call)
    for rejection in rejected_arguments(sheet.api, name, shape):
        argument, parameter, has, rejects = rejection
        keywords = (keyword for keyword in use.call.keywords if keyword.arg == argument)
        node: Located = use.call.args[argument] if isinstance(argument, int) else next(keywords)
        _report(use, node, rejection, sheet.failing(use, rejects, has, "TypeError", parameter), sheet)
    for word, key in unpacked_keywords(use.call, sheet.module) if shape.unpacks else ():
        for rejection in rejected_arguments(sheet.api, name, Shape(0, (word,), True)):
            # A release fails only if it reaches both the call and the place that adds the keyword.
            call = sheet.failing(use, rejection.rejects, rejection.has, "TypeError", word)
            added = sheet.failing(use._replace(node=key), call.reached | call.unchecked, rejection.has, "", word)
            reached = call.reached & added.reached
            verdict = Verdict(reached, (added.reached | added.unchecked) & ~reached, call.reason or added.reason)
            _report(use, key, rejection, verdict, sheet)


def _report(use: Use, node: Located, rejection: Rejection, verdict: Verdict, sheet: Sheet) -> None:
    name, parameter = use.callee, rejection.parameter
    failing, unchecked, reason = verdict
    if failing and (excuse := _excuse(use, rejection, failing, sheet)):
        failing, unchecked, reason = 0, failing | unchecked, excuse
    label = f"{dotted(name)}({parameter}=)" if parameter else f"{dotted(name)}()"
    sheet.add_unchecked(node, RULE, label, unchecked, reason)
    sheet.add_need(node, RULE, label, failing, rejection.has)
    if failing := failing & sheet.supported:
        sheet.add(node, RULE, dotted(name), failing, *_words(sheet.api, name, rejection, failing))


def _excuse(use: Use, rejection: Rejection, failing: int, sheet: Sheet) -> str:
    """Return why the call in `use` may work on the torch versions `failing` after all, or "" if it cannot."""
    assert use.call is not None
    if rejection.has and _is_passed_the_answer(use.call, rejection.parameter, sheet.module):
        return (
            f"this file tests for `{rejection.parameter}`, and the flag that its function is given may hold the answer"
        )
    if not failing & sheet.supported:
        return ""
    if sheet.analysis.patches.replacement_takes(use.callee, rejection.argument, sheet.module):
        return f"the project replaces `{dotted(use.callee)}`, and its own function may take the argument"
    cls = sheet.module.scope_at((use.node.lineno, use.node.col_offset)).parent
    if cls and use.callee != use.name:
        if (key := (_mixed_in_by, cls)) not in sheet.module.cache:
            sheet.module.cache[key] = _mixed_in_by(cls, sheet)
        if subclass := sheet.module.cache[key]:
            return f"`{subclass}` has a further base class, whose constructor may receive this call of `super()`"
    return ""


def _mixed_in_by(cls: Scope, sheet: Sheet) -> str:
    """Return the name of a class of the project that may send the ``super().__init__`` of `cls` to another class.

    Python passes the call to the next class in the method resolution order of the object's class. A subclass with
    several bases can put another class there.
    """
    resolver = sheet.conditions.world.resolver
    project, here = resolver.project, sheet.module.path
    if not isinstance(cls.node, ast.ClassDef):
        return ""
    own, name = resolver.ancestry(cls), cls.node.name
    # A base from another package may inherit from the torch class too, and then comes before it.
    if len(cls.node.bases) > 1 and isinstance(own[1], OwnClass):
        outside = (each for each in own if not isinstance(each, (OwnClass, TorchName)))
        if not ADDS_NO_METHODS.issuperset(outside):
            return name
    paths = (path for path in project.mentioning(name) if path != here and project.may_affect(path, here))
    for module in (sheet.module, *filter(None, map(project.load, paths))):
        for node in module.nodes_near(name):
            if isinstance(node, ast.ClassDef) and len(node.bases) > 1:
                order = resolver.ancestry(module.scope_at(start(node)).child(node))
                after = order[order.index(own[0]) + 1 :] if own[0] in order else own[1:]
                if _first_constructor(after, sheet.api) != _first_constructor(own[1:], sheet.api):
                    return node.name
    return ""


def _first_constructor(classes: list[Meaning], api: Api) -> Meaning:
    """Return the first of `classes` that may have a constructor of its own. Some, such as Dataset, have none."""
    for each in classes:
        if isinstance(each, OwnClass):
            if "__init__" in each.scope.binders or getattr(each.scope.node, "decorator_list", None):
                return each
        elif not (lacks_a_constructor(api, each.name) if isinstance(each, TorchName) else each in ADDS_NO_METHODS):
            return each
    return None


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
