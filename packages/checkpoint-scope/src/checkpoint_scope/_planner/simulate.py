"""The memory that one call of a block needs over time, for a given set of recomputed ops.

This follows the engine's reference counting. A value is needed by the saved tensors that stand for it, and by the
recomputed ops that read it and have yet to run. It is freed when the last of those is gone.
"""

from collections.abc import Set
from dataclasses import dataclass
from itertools import accumulate

from .records import Graph, Operation

#: The cost of one FLOP. The unit of cost is one byte read or written. A FLOP outweighs any realistic number of bytes,
#: so bytes only decide between plans of equal FLOPs.
FLOP = 1 << 48
#: What it costs to record an op and to dispatch it again.
_REPLAY = 1 << 18
#: The overhead of each op that runs in a scope, whether or not it is recomputed.
_IN_SCOPE = 1 << 17


def cost_of(op: Operation) -> int:
    return op.flops * FLOP + op.moved + _REPLAY


def _cost_of_scope(graph: Graph, chosen: Set[int]) -> int:
    """The overhead of a scope: each op passes through it, and each dropped tensor is hashed in forward and backward."""
    saved = (graph.values[index] for index in {use.value for use in graph.uses})
    return len(graph.ops) * _IN_SCOPE + 2 * sum(graph.memories[v.memory].size for v in saved if v.maker in chosen)


def needed(graph: Graph, allowed: Set[int]) -> tuple[frozenset[int], list[int]]:
    """Those of the `allowed` ops that a saved tensor depends on, and how often each value is then needed."""
    needs = [0] * len(graph.values)
    for use in graph.uses:
        needs[use.value] += use.until is None
    chosen = []
    for index in sorted(allowed, reverse=True):
        op = graph.ops[index]
        for value in op.makes:
            if needs[value]:
                chosen.append(index)
                for read in op.reads:
                    needs[read] += 1
                break
    return frozenset(chosen), needs


@dataclass(frozen=True)
class Outcome:
    """The memory and work that one call of a block adds to `Trace.base`."""

    #: `levels` has the bytes at each tick, and `changes` has a tick and a difference wherever they change. Neither
    #: counts shared memories.
    levels: list[int]
    changes: list[tuple[int, int]]
    #: The tick until which each shared memory is held, by its index.
    shared: dict[int, int]
    #: The ops that backward runs again.
    replayed: list[Operation]
    cost: int
    flops: int


def simulate(graph: Graph, allowed: Set[int]) -> Outcome:
    run = _Run(graph, allowed)
    for tick, until, value in graph.uses:
        if until is None:
            run.deltas[tick] -= run.release(value, tick)
        elif graph.memories[graph.values[value].memory].let_go < tick:  # or else the program still has the tensor
            high, net = run.replay(value, until)
            run.deltas[tick] += high
            run.deltas[until] += net - high
    changes = [(tick, delta) for tick, delta in enumerate(run.deltas) if delta]
    cost, flops = sum(map(cost_of, run.replayed)), sum(op.flops for op in run.replayed)
    if run.replayed:
        cost += _cost_of_scope(graph, run.chosen)
    return Outcome(list(accumulate(run.deltas)), changes, run.shared, run.replayed, cost, flops)


class _Run:
    """The state of one simulated backward pass."""

    def __init__(self, graph: Graph, allowed: Set[int]) -> None:
        self.graph = graph
        self.chosen, self.needs = needed(graph, allowed)
        #: The chosen ops that have yet to run.
        self.pending = set(self.chosen)
        #: The recomputed values that are in memory.
        self.computed: set[int] = set()
        #: For each memory, how many needed values keep it from forward until backward.
        self.holders = [0] * len(graph.memories)
        for value, count in zip(graph.values, self.needs, strict=True):
            if count and value.maker not in self.chosen:
                self.holders[value.memory] += 1
        self.deltas = [0] * graph.ticks
        self.shared: dict[int, int] = {}
        self.replayed: list[Operation] = []

    def release(self, first: int, tick: int) -> int:
        """Lower the reference count of the value `first` by one. Returns the bytes that this frees."""
        graph, needs, freed, stack = self.graph, self.needs, 0, [first]
        while stack:
            index = stack.pop()
            needs[index] -= 1
            if needs[index]:
                continue
            place, maker, _ = graph.values[index]
            memory = graph.memories[place]
            if index in self.computed:
                freed += memory.size
            elif maker in self.pending:
                op = graph.ops[maker]
                if not any(needs[made] for made in op.makes):
                    self.pending.remove(maker)
                    stack += op.reads
            elif maker not in self.chosen:
                self.holders[place] -= 1
                if not self.holders[place] and memory.let_go < tick:
                    if memory.shared:
                        self.shared[place] = tick
                    else:  # only now is it known that the storage had to outlive the program's use of it
                        self.deltas[memory.let_go] += memory.size
                        freed += memory.size
        return freed

    def replay(self, wanted: int, tick: int) -> tuple[int, int]:
        """Recompute a value. Returns by how much memory has grown at the highest point, and at the end."""
        graph, order, stack = self.graph, [], [wanted]
        while stack:
            maker = graph.values[stack.pop()].maker
            if maker in self.pending:
                self.pending.remove(maker)
                order.append(maker)
                stack += graph.ops[maker].reads
        high = net = 0
        for op in map(graph.ops.__getitem__, sorted(order)):
            if op.overwrites is not None:
                size = self._size(op.overwrites)
                if self.needs[op.overwrites] == 1:  # the new value takes over the memory of the old
                    self.computed.discard(op.overwrites)
                else:
                    net += size
                high = max(high, net + op.high)
                net -= size
            else:
                high = max(high, net + op.high)
            for made in op.makes:
                if self.needs[made]:
                    self.computed.add(made)
                    net += self._size(made)
            for read in op.reads:
                net -= self.release(read, tick)
            self.replayed.append(op)
        return high, net

    def _size(self, value: int) -> int:
        return self.graph.memories[self.graph.values[value].memory].size
