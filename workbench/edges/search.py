"""The size of the smallest faithful circuit."""

from workbench.edges.batches import Batches
from workbench.edges.effects import keeping, run_plans
from workbench.edges.graph import Edges, Graph


def ladder(largest: int) -> list[int]:
    """1, 2, 5, 10, 20... up to `largest`."""
    return [step * 10**power for power in range(9) for step in (1, 2, 5) if step * 10**power <= largest]


def smallest_size(batches: Batches, ranking: Edges, target: float) -> int:
    """The fewest leading edges of `ranking` whose circuit reaches the target faithfulness on these pairs.

    Sizes are tried upwards along the ladder, and the first rung that succeeds is narrowed to within 5% by
    bisection. Faithfulness is not monotonic, so a smaller size between two rungs can be missed.
    """
    graph = Graph.of(batches.metric.anatomy)

    def reaches(size: int) -> bool:
        edges = graph.prune(ranking[:size])
        if not len(edges):
            return False
        runs = run_plans(batches, keeping(batches, [edges]), f"Trying {size:,} edges", reports=None)
        return runs.share(0).value >= target

    low, high = 0, len(ranking)
    for size in ladder(len(ranking) - 1):
        if reaches(size):
            high = size
            break
        low = size
    while high - low > max(1, 0.05 * high):
        middle = (low + high) // 2
        low, high = (low, middle) if reaches(middle) else (middle, high)
    return high
