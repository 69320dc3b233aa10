"""Where the nodes of a circuit drawing go."""

import numpy as np
from jaxtyping import Float, Int

COLUMNS = 9
_WORK = 30_000_000  # comparisons for crossings in one round, which keeps a layout under a second
_CAREFUL = 80  # past this many links, keeping clear of them all is hopeless


def curve(start: np.ndarray, end: np.ndarray, along: np.ndarray) -> np.ndarray:
    """The sideways position of an edge, which leaves and arrives upright, `along` (0 to 1) its way."""
    return start + (end - start) * along**2 * (3 - 2 * along)


def place(rows: Int[np.ndarray, " node"], links: Int[np.ndarray, "link 2"]) -> Float[np.ndarray, " node"]:
    """A column for each node, so that links are upright, cross little and keep clear of other nodes.

    Nodes move one at a time to their best column, from a few seeded starts: fewer in a larger drawing.
    """
    columns = max(COLUMNS, int(np.bincount(rows).max()))
    rng = np.random.default_rng(0)
    work = len(rows) * columns * len(links) ** 2 * (rows.max() + 1)
    crossings = work <= _WORK
    best, best_cost = np.zeros(len(rows)), np.inf
    for _ in range(int(np.clip(_WORK // max(work, 1), 1, 6))):
        x = np.zeros(len(rows))
        for row in np.unique(rows):
            x[rows == row] = rng.permutation(columns)[: (rows == row).sum()]
        for _ in range(4):
            before = x
            for node in rng.permutation(len(rows)):
                options = np.tile(x, (columns, 1))
                taken = (rows == rows[node]) & (options == np.arange(columns)[:, None])
                options[taken] = x[node]  # whoever has that column swaps with the node
                options[:, node] = np.arange(columns)
                x = options[_cost(options, rows, links, crossings=crossings).argmin()]
            if (x == before).all():
                break
        if (cost := _cost(x[None], rows, links, crossings=crossings)[0]) < best_cost:
            best, best_cost = x, cost
    return best


def extend(
    x: Float[np.ndarray, " node"], rows: Int[np.ndarray, " node"], links: Int[np.ndarray, "link 2"]
) -> Float[np.ndarray, " node"]:
    """Give a column to each node whose `x` is NaN, in the order of `links`, and move none that has one.

    So a drawing can gain edges without its nodes changing places. It stays as narrow as its fullest row.
    """
    x = x.copy()
    width = max(COLUMNS, int(np.bincount(rows).max()), int(np.nanmax(x) - np.nanmin(x)) + 1)
    columns = np.nanmin(x) - (width - 1 - np.nanmax(x) + np.nanmin(x)) // 2 + np.arange(width)
    nodes, first = np.unique(links, return_index=True)
    for node, link in zip(nodes[first.argsort()], np.sort(first) // 2, strict=True):
        if not np.isnan(x[node]):
            continue
        free = columns[~np.isin(columns, x[rows == rows[node]])]
        cost = 0.1 * np.abs(free - columns.mean()) + 0.5 * (
            free[:, None] == x[abs(rows - rows[node]) < 4]
        ).sum(1)
        x[node] = 0
        if link < _CAREFUL:
            known = np.flatnonzero(~np.isnan(x))
            drawn = links[: link + 1][np.isin(links[: link + 1], known).all(1)]
            options = np.where(known == node, free[:, None], x[known])
            levels = np.unique(rows[known], return_inverse=True)[1]
            cost += _cost(options, levels, np.searchsorted(known, drawn), crossings=False)
        x[node] = free[cost.argmin()]
    return x


def _cost(
    x: Float[np.ndarray, "option node"], rows: np.ndarray, links: np.ndarray, *, crossings: bool
) -> Float[np.ndarray, " option"]:
    start, end = links.T
    levels = np.arange(rows.max() + 1)

    def path(offset: float) -> Float[np.ndarray, "option link level"]:
        along = (levels + offset - rows[start, None]) / (rows[end] - rows[start])[:, None]
        return curve(x[:, start, None], x[:, end, None], along.clip(0, 1))

    below, above = path(-0.35), path(0.35)  # where a link enters and leaves each row's boxes
    passes = (rows[start, None] < rows) & (rows < rows[end, None])
    clearance = np.abs((below + above)[:, :, rows] / 2 - x[:, None]) - np.abs(above - below)[:, :, rows] / 2
    overlaps = ((0.6 - clearance).clip(0, 0.6) * passes).sum((1, 2))
    sideways = np.abs(x[:, start] - x[:, end])
    cost = 12 * overlaps + (0.1 * sideways + 0.3 * sideways**2 / (rows[end] - rows[start])).sum(1)
    if crossings:
        first, second = np.triu_indices(len(links), 1)
        present = (rows[start, None] <= levels) & (levels < rows[end, None])
        pair, level = np.nonzero(present[first] & present[second])
        centre = path(0)
        low, high = (centre[:, first[pair], at] - centre[:, second[pair], at] for at in (level, level + 1))
        together = np.abs(low) + np.abs(high) < 0.4  # two links that would read as one
        cost += 0.6 * (low * high < 0).sum(1) + 0.5 * together.sum(1)
    return cost
