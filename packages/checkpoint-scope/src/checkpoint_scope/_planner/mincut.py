"""Choosing the ops to recompute in one submodule, by a minimum cut that weighs stored bytes against extra work.

The flow network has a node for each tensor value and for each op. A node on the source side of the cut means "backward
needs this value" or "this op is recomputed". The capacity of each edge that is cut is then a price that is paid:

    source -> saved value      never cut: backward needs the value
    value  -> op that made it  cut if the value is needed and not recomputed: the price is its bytes
    input  -> sink             cut if the input is needed: the price is its bytes
    op     -> sink             cut if the op is recomputed: the price is its work
    op     -> value it reads   never cut: a recomputed op needs what it reads
"""

from collections import deque
from collections.abc import Sequence

from .records import Graph

_NEVER_CUT = 1 << 256


def cheapest(graph: Graph, value_prices: Sequence[int], op_prices: Sequence[int]) -> set[int]:
    """Return the indices of the ops to recompute, so that the total price is lowest.

    The total is `op_prices` summed over the recomputed ops, plus `value_prices` summed over the values that must be
    stored. Of equally cheap answers, the one with the fewest ops is returned.
    """
    first_op = len(graph.values)
    spare: list[dict[int, int]] = [{} for _ in range(first_op + len(graph.ops))]
    to_sink = [0] * first_op + list(op_prices)

    def connect(tail: int, head: int, capacity: int) -> None:
        spare[tail][head], spare[head][tail] = capacity, 0

    for index, value in enumerate(graph.values):
        price = value_prices[index] if value.keepable else _NEVER_CUT
        if value.maker is None:
            to_sink[index] = price
        else:
            connect(index, first_op + value.maker, price)
    for index, op in enumerate(graph.ops):
        for read in op.reads:
            connect(first_op + index, read, _NEVER_CUT)

    source_side: set[int] = set()
    for saved in sorted({use.value for use in graph.uses}):
        while saved not in source_side:
            _augment(saved, spare, to_sink, source_side)
    return {node - first_op for node in source_side if node >= first_op}


def _augment(start: int, spare: list[dict[int, int]], to_sink: list[int], source_side: set[int]) -> None:
    """Send flow from the node `start` along a shortest path to the sink, as one step of the max-flow algorithm.

    If there is no path, none of the nodes that the search reached will ever have one. They are added to `source_side`,
    and later searches skip them.
    """
    came_from, queue = {start: start}, deque([start])
    while queue:
        node = queue.popleft()
        if to_sink[node]:
            edges, head = [], node
            while head != start:
                edges.append((came_from[head], head))
                head = came_from[head]
            flow = min([to_sink[node], *(spare[tail][head] for tail, head in edges)])
            to_sink[node] -= flow
            for tail, head in edges:
                spare[tail][head] -= flow
                spare[head][tail] += flow
            return
        for head, capacity in spare[node].items():
            if capacity and head not in came_from and head not in source_side:
                came_from[head] = node
                queue.append(head)
    source_side.update(came_from)
