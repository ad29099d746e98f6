"""What the check of one file gives."""

from dataclasses import dataclass, field

from .._findings import Finding, Need, Unchecked
from .._fixes.edits import Fix


@dataclass
class Outcome:
    findings: list[Finding] = field(default_factory=list)
    unchecked: list[Unchecked] = field(default_factory=list)
    needs: list[tuple[str, Need]] = field(default_factory=list)
    failure: str | None = None
    fixes: list[tuple[Finding | None, Fix]] = field(default_factory=list)
    """Filled only when fixing. The removal of an unused import belongs to no finding."""
