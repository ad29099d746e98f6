"""missing-name: a module, function, class, attribute or operator that a supported release lacks.

A `Sheet` holds what a rule may ask about the file being checked, and collects the findings.
"""

import functools
from typing import NamedTuple

from .._data.api import INSTANCE, Api, Name, dotted
from .._guards.callers import Verdict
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
    """Where the database cannot tell whether the name exists."""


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
    if shadowing.check(use, name, missing, sheet) or not missing:
        return
    present, first_absent = api.lookup(name).present, api.first_absent(name, missing)
    failing, unchecked, reason = _verdict(use, name, missing, first_absent[-1], sheet)
    if failing and use.kind is not Kind.ASSIGNED and (supplier := _supplier(name, failing, sheet)):
        failing, unchecked, reason = 0, failing | unchecked, supplier
    too_old = failing & sheet.supported & sheet.timeline.before_last(present)
    if too_old and _may_be_internal(name, too_old, sheet) and not sheet.reaching_from_within(use, too_old):
        failing, unchecked = failing & sheet.timeline.after(present), unchecked | too_old
        reason = "the project guards each of its own calls, but a user could call this code"
    sheet.add_unchecked(use.node, RULE, dotted(name), unchecked, reason)
    sheet.add_need(use.node, RULE, dotted(name), failing, present)
    if failing := failing & sheet.supported:
        message = f"`{dotted(name)}` {lifetime(api, present, failing, name[0])}"
        sheet.add(use.node, RULE, dotted(name), failing, message, _advice(api, name, failing), sheet.replacement(use))


def _may_be_internal(name: Name, too_old: int, sheet: Sheet) -> bool:
    """Whether there is a sign that the function around a use is only for the project's own calls."""
    folder = sheet.module.path.parent
    is_in_a_subpackage = sheet.conditions.world.resolver.project.top_package(folder) not in (None, folder)
    return is_in_a_subpackage or sheet.analysis.patches.tests_for(sheet.api.first_absent(name, too_old))


def _verdict(use: Use, name: Name, missing: int, word: str, sheet: Sheet) -> Verdict:
    api, present = sheet.api, sheet.api.lookup(name).present
    if use.kind is Kind.NEVER_EVALUATED:
        return Verdict(0 if present else missing)
    if use.kind is Kind.ASSIGNED and not (present and api.rejects_assignment(name)):
        return Verdict()
    if use.kind is not Kind.FROM_IMPORT:
        return sheet.failing(use, missing, present, (Kind.IMPORT if use.kind is Kind.IMPORT else Kind.READ).value, word)
    no_module = missing & api.lookup(use.name[:-1]).missing
    first = sheet.failing(use, no_module, present, Kind.IMPORT.value, word)
    second = sheet.failing(use, missing & ~no_module, present, use.kind.value, word)
    return Verdict(first.reached | second.reached, first.unchecked | second.unchecked, first.reason or second.reason)


def _supplier(name: Name, failing: int, sheet: Sheet) -> str:
    """A phrase that says what else may add the name to torch, such as the project itself. Empty if nothing does."""
    api, analysis = sheet.api, sheet.analysis
    if api.came_from_a_vendor(name, failing):
        return "a vendor's package added this device to torch before torch had it"
    absent = api.first_absent(name, failing)
    is_set_here = (sets(node, absent[-1]) for node in sheet.module.nodes_near(absent[-1]))
    if api.lookup(absent).is_set_on_objects and any(is_set_here):
        return "this file sets an attribute of that name itself"
    # Outside the supported range a missing name is no error, and may not be worth reading the whole project.
    anywhere = bool(failing & sheet.supported) or analysis.callers_for_minimum is analysis.callers
    if not api.rejects_assignment(name) and analysis.patches.adds(absent, sheet.module, anywhere=anywhere):
        return "the project adds this name to torch itself"
    return ""


def _advice(api: Api, name: Name, failing: int) -> str:
    if not (present := api.lookup(name).present):
        near = near_names(api, name, failing, 1)
        return f"Did you mean `{near[0]}`?" if near else "Correct the name, or remove the use."
    replacement = api.deprecation(name)[1] if failing & api.timeline.after(present) else ""
    return (f"torch recommends `{replacement}`. " if replacement else "") + remedy(api.timeline, failing, present)
