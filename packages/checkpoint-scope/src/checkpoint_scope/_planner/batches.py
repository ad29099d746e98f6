"""Finding the batch of a data set that needs the most memory."""

import heapq
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from .._snapshot import random_states

#: A collator may draw the size of each batch at random, so each choice of rows is collated this often.
_DRAWS = 16


class _Row(NamedTuple):
    """A row of the data set. Rows compare by their size, and then by the number of positions that are not padding."""

    elements: int
    attended: int
    number: int
    row: Any


def costliest_batch(rows: Iterable[Any], collate: Callable[[list[Any]], Any], size: int) -> Any:
    """Return the largest batch of `size` rows that `collate` can make.

    Each row is collated by itself to see how large it is, and only the few rows that can matter are kept.

    A collator that pads makes each dimension of each field as long as in any row, and a short row then brings in a
    mask. A collator that joins rows makes the largest batch from the longest rows. This tries both, and returns the
    larger batch.
    """
    longest: list[_Row] = []
    longest_in: dict[object, tuple[int, _Row]] = {}
    shortest, same_draws = None, random_states()
    for number, row in enumerate(rows):
        fields = _fields_of(row, collate, size, same_draws)
        mask = fields.get(("attention_mask",))
        entry = _Row(_elements(fields.values()), 0 if mask is None else int(mask.count_nonzero()), number, row)
        (heapq.heappush if len(longest) < size else heapq.heappushpop)(longest, entry)
        shortest = min(shortest or entry, entry)
        for key, tensor in fields.items():
            for dimension, length in enumerate(tensor.shape):
                longest_in[key, dimension] = max(longest_in.get((key, dimension), (0, entry)), (length, entry))
    if shortest is None:
        raise ValueError("the data set has no rows, so there is no batch to plan for")
    longest.sort(reverse=True)
    widest = sorted((entry for _, entry in longest_in.values()), reverse=True)
    padded = list({entry.number: entry for entry in (*widest, shortest, *longest)}.values())[:size]
    batches = (collate([entry.row for entry in chosen]) for chosen in (padded, longest) * _DRAWS)
    return max(batches, key=lambda batch: _elements(tensor for _, tensor in tensors_of(batch)))


def _fields_of(
    row: Any, collate: Callable[[list[Any]], Any], size: int, same_draws: Callable[[], None]
) -> dict[object, Tensor]:
    """Collate one row, and return its tensors by their keys.

    The collator gets the same random numbers for each row, so that chance does not decide which row is largest.
    """
    resume = random_states()
    same_draws()
    try:
        batch = collate([row])
    except Exception:  # some collators, such as those that mix rows, take only a whole batch
        batch = collate([row] * size)
    resume()
    return dict(tensors_of(batch))


def tensors_of(batch: object, path: tuple[object, ...] = ()) -> Iterator[tuple[tuple[object, ...], Tensor]]:
    """Each tensor of a batch, with the keys that lead to it."""
    if isinstance(batch, Tensor):
        yield path, batch
    elif isinstance(batch, (Mapping, list, tuple)):
        for key, value in batch.items() if isinstance(batch, Mapping) else enumerate(batch):
            yield from tensors_of(value, (*path, key))


def _elements(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors)
