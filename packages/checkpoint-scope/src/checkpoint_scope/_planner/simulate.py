"""Simulating how much memory one submodule call needs over time, for a given set of recomputed ops.

The simulation mirrors the reference counting of a real checkpoint scope. A tensor value has one reference for each time
that autograd saved it, and one for each op that reads it and has yet to be recomputed. It is freed when the count
reaches zero.
"""

from collections.abc import Set
from dataclasses import dataclass
from itertools import accumulate

from .records import Graph, Operation

#: The cost of one FLOP, in a unit in which reading or writing one byte costs 1. It is so large that plans are compared
#: by FLOPs first, and bytes only break ties.
FLOP = 1 << 48
#: The fixed cost of recording an op in forward and dispatching it again in backward, in the same unit.
_REPLAY = 1 << 18
#: The fixed cost of each op that runs inside a checkpoint scope, whether or not the op is recomputed.
_IN_SCOPE = 1 << 17


def cost_of(op: Operation) -> int:
    return op.flops * FLOP + op.moved + _REPLAY


def _cost_of_scope(graph: Graph, chosen: Set[int]) -> int:
    """Return the overhead of running the call `graph` in a checkpoint scope that recomputes the ops `chosen`.

    The scope intercepts every op. It also hashes each saved tensor that it frees, once in forward and once in backward.
    """
    saved = (graph.values[index] for index in {use.value for use in graph.uses})
    return len(graph.ops) * _IN_SCOPE + 2 * sum(graph.memories[v.memory].size for v in saved if v.maker in chosen)


def needed(graph: Graph, allowed: Set[int]) -> tuple[frozenset[int], list[int]]:
    """Return the ops among `allowed` that backward would really recompute, and each value's reference count.

    An op is recomputed only if a tensor that was saved for backward depends on its result.
    """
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
    """The result of simulating one submodule call: the memory that it adds to `Trace.base`, and its extra work."""

    #: `levels` has the bytes in use at each time of the call. `changes` has the same information as pairs of a time and
    #: a difference. Both leave out the storages that other calls may keep alive too, which are in `shared`.
    levels: list[int]
    changes: list[tuple[int, int]]
    #: For each storage that other calls may keep alive too: its index in `Graph.memories`, and the time until which
    #: this call keeps it.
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
        elif graph.memories[graph.values[value].memory].let_go < tick:
            # Recompute the tensor only if the user's code has dropped it by now. Otherwise backward reuses the live
            # tensor.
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
        #: The ops in `chosen` that have not been recomputed yet.
        self.pending = set(self.chosen)
        #: The recomputed values that are in memory.
        self.computed: set[int] = set()
        #: For each of `graph.memories`, how many stored values keep that storage alive for backward.
        self.holders = [0] * len(graph.memories)
        for value, count in zip(graph.values, self.needs, strict=True):
            if count and value.maker not in self.chosen:
                self.holders[value.memory] += 1
        self.deltas = [0] * graph.ticks
        self.shared: dict[int, int] = {}
        self.replayed: list[Operation] = []

    def release(self, first: int, tick: int) -> int:
        """Lower the reference count of `graph.values[first]` by one, and return the bytes that this frees."""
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
                    else:
                        # Backward kept the storage alive past the time `let_go`, at which it would otherwise have been
                        # freed. So count its bytes from that time until now.
                        self.deltas[memory.let_go] += memory.size
                        freed += memory.size
        return freed

    def replay(self, wanted: int, tick: int) -> tuple[int, int]:
        """Simulate recomputing the value `wanted`. Return the growth in bytes at the highest point, and at the end."""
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
                if self.needs[op.overwrites] == 1:  # no other op needs the old value, so this op can run in place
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
