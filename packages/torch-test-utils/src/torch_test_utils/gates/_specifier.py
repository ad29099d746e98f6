"""Defines `torch_matches`. Existing pickles refer to the function by this module's name, so do not move it."""

from __future__ import annotations

from collections.abc import Sequence

from .._common.versions import Ranges, release_of
from .._core.build import installed_release


def torch_matches(spec: str | Sequence[str], version: str | None = None) -> bool:
    """Tell whether a torch ``version``, by default the installed one, lies in the range ``spec``.

    Only the release numbers are compared, so a nightly, source, vendor or ``+cpu`` build counts as the release in its
    name. A version such as 2.7 in ``spec`` covers all patches of 2.7. Clauses joined by commas must all hold, and ``*``
    matches anything. If ``spec`` is a list of ranges, any one of them may match. This function does not import torch.

    >>> torch_matches("<=2.7", "2.7.1+cpu"), torch_matches(">2.7", "2.7.1+cpu")
    (True, False)
    >>> torch_matches(">=2.5,!=2.6.*", "2.5.0a0+872d972e41.nv24.08")
    True

    Raises:
        ValueError: ``spec`` or ``version`` cannot be read.
        TypeError: either is a number rather than a string.
        ModuleNotFoundError: no version is given and torch is not installed.
    """
    return Ranges.parse(spec).matches(installed_release() if version is None else release_of(version))
