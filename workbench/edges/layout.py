"""Where the nodes of a circuit drawing go."""

import numpy as np
from jaxtyping import Float, Int

COLUMNS = 9


def curve(start: np.ndarray, end: np.ndarray, along: np.ndarray) -> np.ndarray:
    """The sideways position of an edge, which leaves and arrives upright, `along` (0 to 1) its way."""
    return start + (end - start) * along**2 * (3 - 2 * along)


def place(
    rows: Int[np.ndarray, " node"], links: Int[np.ndarray, "link 2"], rounds: int = 4
) -> Float[np.ndarray, " node"]:
    """A column for each node, so that links are upright, cross little and keep clear of other nodes.

    Nodes move one at a time to their best column, from a few seeded starts.
    """
    columns = max(COLUMNS, int(np.bincount(rows).max()))
    rng = np.random.default_rng(0)
    quick = len(links) > 80
    best, best_cost = np.zeros(len(rows)), np.inf
    for _ in range(1 if quick else 6):
        x = np.zeros(len(rows))
        for row in np.unique(rows):
            x[rows == row] = rng.permutation(columns)[: (rows == row).sum()]
        for _ in range(1 if quick else rounds):
            for node in rng.permutation(len(rows)):
                options = np.tile(x, (columns, 1))
                taken = (rows == rows[node]) & (options == np.arange(columns)[:, None])
                options[taken] = x[node]  # whoever has that column swaps with the node
                options[:, node] = np.arange(columns)
                x = options[_cost(options, rows, links, crossings=not quick).argmin()]
        if (cost := _cost(x[None], rows, links, crossings=not quick)[0]) < best_cost:
            best, best_cost = x, cost
    return best


def _cost(
    x: Float[np.ndarray, "option node"], rows: np.ndarray, links: np.ndarray, *, crossings: bool
) -> Float[np.ndarray, " option"]:
    start, end = links.T
    along = (np.arange(rows.max() + 1) - rows[start, None]) / (rows[end] - rows[start])[:, None]
    path = curve(x[:, start, None], x[:, end, None], along.clip(0, 1))
    passes = ((along > 0) & (along < 1))[:, rows]
    overlaps = ((0.75 - np.abs(path[:, :, rows] - x[:, None])).clip(0) * passes).sum((1, 2))
    sideways = np.abs(x[:, start] - x[:, end])
    cost = 12 * overlaps + (0.1 * sideways + 0.3 * sideways**2 / (rows[end] - rows[start])).sum(1)
    if crossings:
        present = (along >= 0) & (along <= 1)
        side = np.sign(path[:, :, None] - path[:, None]) * (present[:, None] & present)
        cost += 0.3 * (side[..., 1:] * side[..., :-1] < 0).sum((1, 2, 3))
    return cost
