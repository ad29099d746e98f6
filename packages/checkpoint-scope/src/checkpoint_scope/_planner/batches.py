"""Finding the batch of a data set that needs the most memory."""

import heapq
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from .._snapshot import random_states

#: A collate function may pick the size of a batch at random. So each candidate list of rows is collated this many
#: times, and the largest result counts.
_DRAWS = 16


class _Row(NamedTuple):
    """A row of the data set. Rows sort by their number of elements, and then by their number of non-padding tokens."""

    elements: int
    attended: int
    number: int
    row: Any


def costliest_batch(rows: Iterable[Any], collate: Callable[[list[Any]], Any], size: int) -> Any:
    """Return the largest batch of `size` rows that `collate` can make.

    Each row is collated by itself to see how large it is, and only the few rows that can matter are kept. Two candidate
    batches are then built, because collate functions work in two ways:

    - If `collate` pads rows, the largest batch has the longest row in each dimension of each field. It also has the
      shortest row, because padding makes the model build an attention mask.
    - If `collate` concatenates rows, the largest batch simply has the longest rows.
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

    `same_draws` resets the random generators, so that `collate` gets the same random numbers for each row. Otherwise
    chance would decide which row is largest.
    """
    resume = random_states()
    same_draws()
    try:
        batch = collate([row])
    except Exception:  # some collators, such as those that mix rows, accept only a full batch
        batch = collate([row] * size)
    resume()
    return dict(tensors_of(batch))


def tensors_of(batch: object, path: tuple[object, ...] = ()) -> Iterator[tuple[tuple[object, ...], Tensor]]:
    """Yield each tensor in a nested `batch`, with the dict keys and list indices that lead to it."""
    if isinstance(batch, Tensor):
        yield path, batch
    elif isinstance(batch, (Mapping, list, tuple)):
        for key, value in batch.items() if isinstance(batch, Mapping) else enumerate(batch):
            yield from tensors_of(value, (*path, key))


def _elements(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors)
