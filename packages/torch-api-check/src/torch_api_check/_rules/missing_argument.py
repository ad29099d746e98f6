"""missing-argument: a keyword that a supported release lacks."""

import difflib

from .._data.api import Api, Name, dotted
from .._data.calls import rejected_arguments
from .._uses.records import Use, shape_of
from .sheet import Located, Sheet
from .wording import lifetime, remedy

RULE = "missing-argument"


def check(use: Use, sheet: Sheet) -> None:
    if not (use.call and use.is_evaluated):
        return
    name = use.callee
    for argument, parameter, has, rejects in rejected_arguments(sheet.api, name, shape_of(use.call)):
        keywords = (keyword for keyword in use.call.keywords if keyword.arg == argument)
        node: Located = use.call.args[argument] if isinstance(argument, int) else next(keywords)
        failing, unchecked, reason = sheet.failing(use, rejects, has, "TypeError", parameter)
        sheet.add_unchecked(node, RULE, f"{dotted(name)}({parameter}=)", unchecked, reason)
        sheet.add_need(node, RULE, f"{dotted(name)}({parameter}=)", failing, has)
        if failing := failing & sheet.supported:
            message = f"The argument `{parameter}` of `{dotted(name)}` {lifetime(sheet.timeline, has, failing)}"
            advice = remedy(sheet.timeline, failing, has) if has else _for_a_typo(sheet.api, name, parameter)
            sheet.add(node, RULE, dotted(name), failing, message, advice)


def _for_a_typo(api: Api, name: Name, parameter: str) -> str:
    keywords = {keyword for signature, _ in api.signatures(name) for keyword in signature.keywords}
    near = difflib.get_close_matches(parameter, sorted(keywords), 1)
    return f"Did you mean `{near[0]}`?" if near else "Remove the argument."
