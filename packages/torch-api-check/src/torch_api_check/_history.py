"""``torch-api history``: shows in which torch releases a name was added, changed and removed."""

import itertools
import re
from collections.abc import Iterator

from ._data.api import INSTANCE, PACKAGES, Api, Name, dotted
from ._errors import CheckError
from ._rules.wording import known_part, near_names

_SHORTHANDS = {"F": "torch.nn.functional", "dist": "torch.distributed", **{name: name for name in PACKAGES}}
_MAX_SUGGESTIONS = 8


def changes(api: Api, name: Name, old: int, new: int) -> Iterator[tuple[str, str]]:
    """Yield each change to `name` between the torch releases `old` and `new`, which are bit masks.

    A change is a description, together with the parameter that it concerns, or "" if it concerns the whole name.
    """
    found = api.lookup(name)
    if found.missing & old and found.present & new:
        yield "added", ""
    if found.present & old and found.missing & new:
        yield "removed", ""
    deprecated, replacement = api.deprecation(name)
    if deprecated & new and not deprecated & old:
        yield "deprecated" + (f" in favour of {replacement}" if replacement else ""), ""
    if not (found.present & old and found.present & new):
        return
    keywords = {
        keyword for signature, points in api.signatures(name) if points & (old | new) for keyword in signature.keywords
    }
    for keyword in sorted(keywords - {"self"}):
        has, rejects = api.keyword(name, keyword)
        if rejects & old and has & new:
            yield f"argument {keyword} added", keyword
        if has & old and rejects & new:
            yield f"argument {keyword} removed", keyword
    for parameter, defaults in api.defaults(name).items():
        before, after = ([default for default, points in defaults.items() if points & side] for side in (old, new))
        if before and after and before != after:
            yield f"default of {parameter} changed from {before[0]} to {after[0]}", parameter


def history(api: Api, written: str) -> list[str]:
    """Return the lines that describe the history of `written`, the dotted name as the user typed it.

    Raises:
        CheckError: If no release has the name.
    """
    first, *rest = written.strip().removesuffix("()").split(".")
    name = (*_SHORTHANDS.get(first, f"torch.{first}").split("."), *rest)
    if len(name) > 20 or not all(part.isidentifier() for part in name):
        raise CheckError(f"{written[:100]!r} is not a dotted name. Write one such as torch.nn.Module.compile.")
    if len(name) > 2 and api.lookup(on_objects := (*name[:-1], INSTANCE, name[-1])).is_set_on_objects:
        name = on_objects
    found, timeline = api.lookup(name), api.timeline
    if not found.present:
        raise CheckError(_not_found(api, name))

    labels = timeline.labels(found.present | found.missing)
    oldest = timeline.masks[labels[0]]
    releases = "torch" if name[0] == "torch" else f"the {name[0]} for torch"
    lines = [f"{dotted(name)} is in {releases} {timeline.describe(found.present)}"]
    events = [(labels[0], "already deprecated")] if api.deprecation(name)[0] & oldest else []
    for before, label in itertools.pairwise(labels):
        events += [(label, change) for change, _ in changes(api, name, timeline.masks[before], timeline.masks[label])]
    width = max((len(label) for label, _ in events), default=0)
    lines += [f"  {label:<{width}}  {change}" for label, change in events] or ["  no change recorded"]
    if unknown := timeline.recorded & ~(found.present | found.missing):
        lines.append(
            f"Not known for {timeline.describe(unknown)}: there it depends on the build or on another package."
        )
    return lines


def _not_found(api: Api, name: Name) -> str:
    releases = api.timeline.describe(api.timeline.recorded)
    absent = next(name[:length] for length in range(2, len(name) + 1) if not api.lookup(name[:length]).present)
    if not api.lookup(absent).missing and known_part(api, name) != absent:
        return f"{dotted(name)} is not recorded: {dotted(absent[:-1])} has members that cannot be listed ahead of time."
    near = near_names(api, absent, api.timeline.recorded)
    # Also suggest the same name in other public modules. Skip private ones, which import many names from elsewhere.
    homes = [
        home
        for home in api.namespaces()
        if re.fullmatch(rf"{name[0]}(\.[a-z]\w*){{0,3}}", home) and name[-1] in api.members(home)
    ]
    candidates = [(*home.split("."), name[-1]) for home in sorted(homes, key=len)]
    candidates += [(*owner, name[-1]) for owner in (("torch", "Tensor"), ("torch", "nn", "Module"))]
    near += [dotted(candidate) for candidate in candidates if api.lookup(candidate).present]
    advice = (
        f"Did you mean {', '.join(list(dict.fromkeys(near))[:_MAX_SUGGESTIONS])}?" if near else "Check the spelling."
    )
    return f"no torch release ({releases}) has {dotted(name)}. {advice}"
