"""missing-name: a module, function, class, attribute or operator that a supported release lacks.

A `Sheet` holds what a rule may ask about the file being checked, and collects the findings.
"""

import ast
import functools
from typing import NamedTuple

from .._data.api import INSTANCE, Api, Name, dotted
from .._guards.callers import Verdict
from .._guards.doubts import Lack, Question
from .._source.scopes import start
from .._uses.lookups import sets
from .._uses.records import Kind, Use
from . import shadowing
from .sheet import Sheet
from .wording import known_part, lifetime, near_names, remedy

RULE = "missing-name"


class _Facts(NamedTuple):
    name: Name
    missing: int
    unrecorded: int
    """The bit set of torch versions for which the database cannot tell whether the name exists."""


@functools.lru_cache(maxsize=2**16)
def _facts(api: Api, written: Name, known: int) -> _Facts:
    name = known_part(api, written)
    missing = api.missing(name) & ~api.lookup(name[:known]).missing
    return _Facts(name, missing, 0 if INSTANCE in written else api.unrecorded(written, known))


def check(use: Use, sheet: Sheet) -> None:
    api = sheet.api
    name, missing, unrecorded = _facts(api, use.name, use.known)
    if unrecorded and use.kind not in (Kind.NEVER_EVALUATED, Kind.ASSIGNED):
        sheet.add_unchecked(
            use.node, RULE, dotted(use.name), unrecorded, "it depends on the build or on another package"
        )
    if use.origin and use.kind is Kind.READ and (not_imported := _facts(api, use.name[: use.known], 1).missing):
        _check_guarded_import(use, use.origin, not_imported & sheet.supported, sheet)
    if shadowing.check(use, name, missing, sheet) or not missing:
        return
    present, first_absent = api.lookup(name).present, api.first_absent(name, missing)
    failing, unchecked, reason = _verdict(use, name, missing, first_absent[-1], sheet)
    if failing and use.kind is not Kind.ASSIGNED and (supplier := _supplier(name, failing, sheet)):
        failing, unchecked, reason = 0, failing | unchecked, supplier
    if failing and use.kind is Kind.READ and (shadowed := failing & api.hidden_by_a_function(first_absent[:-1])):
        failing, unchecked = failing & ~shadowed, unchecked | shadowed
        reason = f"`{dotted(first_absent[:-1])}` is a function, whose attributes are not in the database"
    in_range = failing & sheet.supported
    if (
        in_range
        and use.is_evaluated
        and _is_called_by_a_test_for(use, api.first_absent(name, in_range), in_range, sheet)
    ):
        failing, unchecked = 0, failing | unchecked
        reason = "the project tests for the name, and the answer may decide whether this function is called"
    sheet.add_unchecked(use.node, RULE, dotted(name), unchecked, reason)
    sheet.add_need(use.node, RULE, dotted(name), failing, present)
    if failing := failing & sheet.supported:
        message = f"`{dotted(name)}` {lifetime(api, present, failing, name[0])}"
        sheet.add(use.node, RULE, dotted(name), failing, message, _advice(api, name, failing), sheet.replacement(use))


def _is_called_by_a_test_for(use: Use, absent: Name, failing: int, sheet: Sheet) -> bool:
    """Return whether the result of a test for the name `absent` may decide whether the function with `use` is called.

    If the test is in the same file, any condition around the call may hold its result. If the test is in another file,
    the condition must be computed from it, through the project's variables and functions.
    """
    analysis = sheet.analysis
    if analysis.patches.tests_for(absent, sheet.module):
        search, word = analysis.conditional_calls, ""
    elif analysis.patches.package_tests_for(absent, sheet.module):
        search, word = analysis.feature_calls, absent[-1]
    else:
        return False
    return not search.verdict(sheet.route(use), failing, Question(Lack.REMOVED, word=word)).reached


def _check_guarded_import(use: Use, origin: ast.stmt, lacking: int, sheet: Sheet) -> None:
    """List `use` as unchecked if its import is guarded but the use itself is not.

    On the releases in `lacking`, the guard skips the import `origin`. If no other definition provides a real
    replacement, the variable is then undefined or a constant such as None.
    """
    variable = use.node
    while isinstance(variable, ast.Attribute):
        variable = variable.value
    if not (lacking and isinstance(variable, ast.Name)):
        return
    holder = sheet.module.scope_at(start(variable)).holder(variable.id)
    others = (node for node in holder.definitions(variable.id) if node is not origin) if holder else ()
    if not all(isinstance(getattr(node, "value", None), ast.Constant) for node in others):
        return
    question = Question(Lack.TOO_OLD, Kind.FROM_IMPORT.value)
    if holder:  # If no scope defines the variable, it comes from `import *`, which does not fail on a missing name.
        route = sheet.analysis.reach.route(sheet.module, origin)
        lacking &= 0 if route.only_for_typing else ~sheet.analysis.reach.passage(route, question).points
    reached = sheet.reaching(use._replace(origin=None), lacking, question._replace(exception="NameError")).reached
    reason = f"`{variable.id}` is imported only where torch has it, and nothing here tests for that"
    sheet.add_unchecked(use.node, RULE, dotted(use.name[: use.known]), reached, reason)


def _verdict(use: Use, name: Name, missing: int, word: str, sheet: Sheet) -> Verdict:
    api, present = sheet.api, sheet.api.lookup(name).present
    if use.kind is Kind.NEVER_EVALUATED:
        if present:
            return Verdict()
        reason = "no release has it, but Python evaluates this annotation only if a library asks for it"
        return Verdict(0, missing, f"{reason}. {_advice(api, name, missing)}")
    if use.kind is Kind.ASSIGNED and not (present and api.rejects_assignment(name)):
        return Verdict()
    if use.kind is not Kind.FROM_IMPORT:
        return sheet.failing(use, missing, present, (Kind.IMPORT if use.kind is Kind.IMPORT else Kind.READ).value, word)
    no_module = missing & api.lookup(use.name[:-1]).missing
    first = sheet.failing(use, no_module, present, Kind.IMPORT.value, word)
    second = sheet.failing(use, missing & ~no_module, present, use.kind.value, word)
    return Verdict(first.reached | second.reached, first.unchecked | second.unchecked, first.reason or second.reason)


def _supplier(name: Name, failing: int, sheet: Sheet) -> str:
    """Return a phrase that says what else may add `name` to torch, such as the project itself, or "" if nothing may."""
    api, analysis = sheet.api, sheet.analysis
    if api.came_from_a_vendor(name, failing):
        return "a vendor's package added this device to torch before torch had it"
    absent = api.first_absent(name, failing)
    if absent[1:3] == ("ops", "aten") and not api.lookup(absent).present and analysis.patches.defines_operator(name[3]):
        return "the project defines this operator itself"
    is_set_here = (sets(node, absent[-1]) for node in sheet.module.nodes_near(absent[-1]))
    if api.lookup(absent).is_set_on_objects and any(is_set_here):
        return "this file sets an attribute of that name itself"
    # If only unsupported releases lack the name, the use is not an error and only affects the reported minimum. Then
    # search the whole project only if the search for callers does so too.
    anywhere = bool(failing & sheet.supported) or analysis.callers_for_minimum is analysis.callers
    if not api.rejects_assignment(name) and analysis.patches.adds(absent, sheet.module, anywhere=anywhere):
        return "the project adds this name to torch itself"
    if any(analysis.patches.sets_names_with(prefix, sheet.module) for prefix in _unknown_prefixes(api, absent)):
        return "no release has this private name, but the project may add it with `setattr`"
    return ""


def _unknown_prefixes(api: Api, name: Name) -> list[str]:
    """Return each prefix that turns a name of torch into the private `name`, such as "_old_" for ``torch._old_matmul``.

    Code that wraps a function of torch often keeps the original under such a name. The result is empty if any release
    has `name` itself.
    """
    *owner, word = name
    if not word.startswith("_") or api.lookup(name).present:
        return []
    cuts = (index + 1 for index, letter in enumerate(word[:-1]) if letter == "_")
    return [word[:cut] for cut in cuts if api.lookup((*owner, word[cut:])).present]


def _advice(api: Api, name: Name, failing: int) -> str:
    if not (present := api.lookup(name).present):
        near = near_names(api, name, failing, 1)
        return f"Did you mean `{near[0]}`?" if near else "Correct the name, or remove the use."
    replacement = api.deprecation(name)[1] if failing & api.timeline.after(present) else ""
    return (f"torch recommends `{replacement}`. " if replacement else "") + remedy(api.timeline, failing, present)
