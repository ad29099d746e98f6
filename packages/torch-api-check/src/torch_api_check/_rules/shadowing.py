"""Reports ``missing-name`` for a name that is a module in some releases and a function in others.

A package that has a module ``scan`` may add ``from .scan import scan`` in some release. Before that release the name
cannot be called, and from it on the module's members cannot be read through the name.

A *point* is one version of torch, and a set of points is an integer with one bit for each (see `_data.releases`). A
`Sheet` holds what a rule may ask about the file being checked, and collects the findings.
"""

import ast
import functools

from .._data.api import Api, Name, dotted
from .._uses.records import Kind, Use
from .sheet import Sheet
from .wording import remedy

RULE = "missing-name"


@functools.lru_cache(maxsize=2**16)
def _facts(api: Api, name: Name, known: int) -> tuple[int, Name, int]:
    """Return three facts about whether `name` confuses a module with a function of the same name.

    The first is the torch versions on which `name` is a module that cannot be called. The second is a prefix of `name`
    that is a module hidden by a function, or an empty tuple. The third is the versions on which it is hidden.
    """
    for length in range(max(known, 2), len(name)):
        holder, member = name[:length], name[length]
        hidden = 0 if member.startswith("__") else api.hidden_by_a_function(holder)
        if hidden := hidden and hidden & api.lookup((*holder, member)).present:
            return 0, holder, hidden
    return api.not_callable(name), (), 0


def check(use: Use, name: Name, missing: int, sheet: Sheet) -> bool:
    """Report `use` if it treats a module as the function of the same name, or the reverse. Returns whether it does.

    `missing` is the torch versions that lack `name` altogether. The finding covers them too, so that its advice is
    right for every release.
    """
    api, timeline = sheet.api, sheet.timeline
    not_callable, holder, hidden = _facts(api, name, use.known)
    if not (not_callable or hidden) or not use.is_evaluated:
        return False
    present = api.lookup(name).present
    # Require `use.origin`, an import statement. Without one the name may come from `import_module`, which returns the
    # module even if a function hides it.
    if hidden and use.kind is Kind.READ and use.origin:
        works, failing = present & ~hidden, missing | hidden
        message = f"`{dotted(holder)}` is a function on {timeline.describe(hidden)}, and hides the module of that name"
        other_way = f"Write `from {dotted(holder)} import {name[len(holder)]}`"
    elif not_callable and name == use.name and (use.call or _is_called(use, sheet)):
        works = present & ~not_callable
        failing = missing | not_callable if use.call else missing
        message = f"`{dotted(name)}` is a module on {timeline.describe(not_callable)}, and cannot be called there"
        has_function = api.lookup((*name, name[-1])).present
        other_way = f"Write `from {dotted(name)} import {name[-1]}`" if has_function & not_callable else ""
    else:
        return False
    exception = "TypeError" if use.call and not_callable else use.kind.value
    absent = sheet.failing(use, failing & missing, present, use.kind.value, name[-1])
    wrong = sheet.failing(use, failing & ~missing, works, exception, name[-1])
    failing, unchecked = absent.reached | wrong.reached, absent.unchecked | wrong.unchecked
    sheet.add_unchecked(use.node, RULE, dotted(name), unchecked, absent.reason or wrong.reason)
    sheet.add_need(use.node, RULE, dotted(name), failing, works)
    if failing := failing & sheet.supported:
        if failing & missing:
            message += f". On {timeline.describe(failing & missing)}, `{dotted(name)}` does not exist"
        if other_way and not failing & missing:
            advice = f"{other_way}."
        elif works:
            advice = remedy(timeline, failing | (not_callable | hidden) & sheet.supported, works)
        else:
            advice = (
                f"{other_way}. {remedy(timeline, failing & missing, present)}" if other_way else "Correct the name."
            )
        sheet.add(use.node, RULE, dotted(name), failing, message, advice)
    return True


def _is_called(use: Use, sheet: Sheet) -> bool:
    """Return whether the file calls the name that `use` imports."""
    if not (use.kind is Kind.FROM_IMPORT and isinstance(use.node, ast.alias)):
        return False
    name = use.node.asname or use.node.name
    calls = sheet.module.calls_of(name) if f"{name}(" in sheet.module.text.source else []
    return any(isinstance(call.func, ast.Name) for call, _ in calls)
