"""Phrases for messages, about when torch added or removed a name, and suggestions for misspelled names.

A *point* is one version of torch, and a set of points is an integer with one bit for each (see `_data.releases`).
"""

import ast
import difflib
import functools
import itertools

from .._data.api import INSTANCE, Api, Name, dotted
from .._data.releases import Timeline
from .._source.scopes import Module


def first_label(timeline: Timeline, points: int) -> str:
    return timeline.labels(points & timeline.shipped or points)[0]


def release_of(api: Api, package: str, label: str) -> str:
    """Name the release `label` in a message about `package`: "2.9" for torch, or "torchaudio 2.9 (torch 2.9)"."""
    version = "" if package == "torch" else api.version_of(package, label)
    return f"{package} {version} (torch {label})" if version else label


def lifetime(api: Api, present: int, absent: int, package: str = "torch") -> str:
    """Return a phrase such as "was added in 2.5" that says why the `absent` torch versions lack a name.

    `present` is the set of versions that have the name.
    """
    timeline = api.timeline
    shipped = timeline.shipped
    if not present & shipped:
        releases = f"{'' if package == 'torch' else 'for torch '}{timeline.describe(shipped)}"
        return f"is only in {timeline.describe(present)}" if present else f"is in no {package} release ({releases})"
    events = []
    for has, labels in itertools.groupby(timeline.labels(shipped), lambda label: bool(timeline.masks[label] & present)):
        run = list(labels)
        if has or not any(timeline.masks[label] & absent for label in run):
            continue
        later = timeline.after(timeline.masks[run[-1]])
        if present & shipped & ~later:
            events.append(f"removed in {release_of(api, package, run[0])}")
        if later:
            events.append(f"added in {release_of(api, package, first_label(timeline, later))}")
    phrases = [f"was {' and '.join(events)}"] if events else []
    if absent & timeline.own:
        phrases.append(f"is not in {timeline.describe(absent & timeline.own)}")
    return " and ".join(phrases)


def remedy(timeline: Timeline, failing: int, present: int) -> str:
    too_old, too_new = failing & timeline.before_last(present), failing & timeline.after(present)
    bounds = [f">={first_label(timeline, timeline.after(too_old))}"] if too_old else []
    bounds += [f"<{first_label(timeline, timeline.after(present))}"] if too_new and present & timeline.shipped else []
    action = "Replace or guard it" if too_new else "Guard it"
    return f"{action}, or require torch{','.join(bounds)}." if bounds else f"{action}."


def quoted(module: Module, check: ast.expr) -> str:
    text = module.source_of(check)
    return f"`{text}`" if len(text) <= 80 else "This check"


@functools.lru_cache(maxsize=1024)
def near_names(api: Api, name: Name, points: int, limit: int = 3) -> list[str]:
    """Return up to `limit` names that are spelled like `name`, from the same module or class."""
    members = {member.lower(): member for member in sorted(api.attributes(name[:-1], points))}
    close = difflib.get_close_matches(name[-1].lower(), members, limit, cutoff=0.75)
    return [dotted((*name[:-1], members[word])) for word in close if members[word] != name[-1]]


def known_part(api: Api, name: Name) -> Name:
    """Return the prefix of `name` that the database can judge.

    The prefix ends with the first part that no release has, or just before it if the database cannot tell whether that
    part exists.
    """
    for length in range(2, len(name) + 1):
        found = api.lookup(name[:length])
        if not found.present:
            is_absent = found.missing & ~api.lookup(name[: length - 1]).missing and not api.is_foreign(name)
            name = name[: length if is_absent else length - 1]
            break
    return name[:-1] if name[-1] == INSTANCE else name
