"""Writes the rows of the job matrices in a GitHub workflow, and finds them again after the user has edited the file."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

import yaml

from ..._common.files import MAX_DEPTH
from ..._common.releases import NIGHTLY
from .._project.cells import Cell


@dataclass(frozen=True)
class Row:
    """One row of a workflow's job matrix, which GitHub runs as one job."""

    cell: Cell
    device: str
    shard: tuple[int, int]

    @property
    def name(self) -> str:
        return self.cell.job_name(self.device, self.shard)

    def text(self) -> str:
        return (
            f'{{name: "{self.name}", torch: "{self.cell.torch}", python: "{self.cell.python}", '
            f'device: "{self.device}", shard: "{self.shard[0]}/{self.shard[1]}"}}'
        )


def rows_of(cells: Sequence[Cell], device: str, shards: int) -> list[Row]:
    return [Row(cell, device, (number, shards)) for cell in cells for number in range(1, shards + 1)]


@dataclass(frozen=True)
class Block:
    """The ``include`` list of one job's matrix."""

    node: yaml.SequenceNode

    @property
    def rows(self) -> list[Row]:
        return [row for item in self.node.value if (row := _parsed(item))]

    def expected(self, cells: Sequence[Cell]) -> list[Row]:
        """List the rows that this block should have for ``cells``, keeping its current device and number of shards."""
        first = self.rows[0]
        return rows_of(cells, first.device, first.shard[1])

    def updated(self, workflow: str, cells: Sequence[Cell]) -> str:
        """Return the ``workflow`` text with this block's rows updated for ``cells``.

        Rows that are still needed keep their text, including any edits by the user.
        """
        spellings: dict[Row | None, list[str]] = {}
        for item in self.node.value:
            spellings.setdefault(_parsed(item), []).append(workflow[item.start_mark.index : _end(item, workflow)])
        items = [text for row in self.expected(cells) for text in spellings.get(row, [row.text()])]
        items += spellings.get(None, [])  # Keep the items that the user added and that are not in our format.
        start = self.node.start_mark
        separator = f"\n{' ' * start.column}- "
        text = f"[{', '.join(items)}]" if self.node.flow_style else f"- {separator.join(items)}"
        return workflow[: start.index] + text + workflow[_end(self.node, workflow) :]


def find_blocks(workflow: str) -> list[Block]:
    """Return the matrix ``include`` lists in the ``workflow`` text that we generated, except that of the nightly job.

    Raises:
        ValueError: the text is not YAML, or is nested too deeply.
    """
    try:
        _check_depth(workflow)
        document = yaml.compose(workflow, yaml.SafeLoader)
    except yaml.YAMLError as error:
        raise ValueError(f"it is not valid YAML: {' '.join(str(error).split())}") from error
    blocks = {}  # Keyed by offset, since several jobs may share one list through a YAML alias.
    for job in _members(_members(document).get("jobs")).values():
        node = _members(_members(_members(job).get("strategy")).get("matrix")).get("include")
        if isinstance(node, yaml.SequenceNode) and any(row.cell.torch != NIGHTLY for row in Block(node).rows):
            blocks[node.start_mark.index] = Block(node)
    return [blocks[position] for position in sorted(blocks)]


def _check_depth(workflow: str) -> None:
    depth = 0
    for event in yaml.parse(workflow, yaml.SafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep, which is the limit")


def _members(node: yaml.Node | None) -> dict[str, yaml.Node]:
    pairs = node.value if isinstance(node, yaml.MappingNode) else []
    return {key.value: value for key, value in pairs if isinstance(key, yaml.ScalarNode)}


def _parsed(node: yaml.Node) -> Row | None:
    members = {key: value.value for key, value in _members(node).items() if isinstance(value, yaml.ScalarNode)}
    shard = re.fullmatch(r"([0-9]{1,3})/([0-9]{1,3})", members.get("shard", ""))
    if shard is None or not {"torch", "python", "device"} <= members.keys():
        return None
    return Row(Cell(members["torch"], members["python"]), members["device"], (int(shard[1]), int(shard[2])))


def _end(node: yaml.Node, workflow: str) -> int:
    """Return the offset in ``workflow`` at which the text of ``node`` ends.

    PyYAML's end mark for an indented list or mapping is too late: it includes any comments and blank lines that follow.
    """
    while isinstance(node, yaml.CollectionNode) and not node.flow_style:
        last = node.value[-1][1] if isinstance(node, yaml.MappingNode) else node.value[-1]
        # `last` is a YAML alias. PyYAML gives it the position of its anchor, which is earlier in the file.
        if last.start_mark.index <= node.start_mark.index:
            return len(workflow[: node.end_mark.index].rstrip())
        node = last
    end: int = node.end_mark.index
    return end
