"""Pointwise normalised kernel alignment (Kolling et al., TMLR 2025)."""

from typing import Any

import numpy as np
from jaxtyping import Float

from workbench.errors import WorkbenchError

_CHUNK = 2048


def pnka(before: Any, after: Any) -> Float[np.ndarray, " input"]:
    """How alike each input stands to all the others in two [input, width] representations, from -1 to 1.

    With centred columns, it is the cosine between the input's rows of Y Y^T and Z Z^T. Neither matrix is
    formed for many inputs, so memory is linear in them. An input that sits at the mean gets NaN.
    """
    y, z = _matrix(before, "before"), _matrix(after, "after")
    if len(y) != len(z) or len(y) < 3:
        raise WorkbenchError(
            f"PNKA compares the same three or more inputs twice, not {len(y)} with {len(z)}."
        )
    centres = y.mean(0, dtype=np.float64), z.mean(0, dtype=np.float64)

    def chunks() -> Any:
        return (
            (y[at : at + _CHUNK] - centres[0], z[at : at + _CHUNK] - centres[1])
            for at in range(0, len(y), _CHUNK)
        )

    if len(y) <= min(_CHUNK, y.shape[1], z.shape[1]):  # few inputs: the kernels are the smaller matrices
        first, second = (x @ x.T for x in next(chunks()))
        sums = np.stack([(first * second).sum(1), (first**2).sum(1), (second**2).sum(1)])
    else:
        yz = yy = zz = np.zeros(())
        for a, b in chunks():
            yz, yy, zz = yz + a.T @ b, yy + a.T @ a, zz + b.T @ b
        sums = np.hstack(
            [[(a @ yz * b).sum(1), (a @ yy * a).sum(1), (b @ zz * b).sum(1)] for a, b in chunks()]
        )
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.clip(sums[0] / np.sqrt(sums[1]) / np.sqrt(sums[2]), -1, 1)


def _matrix(values: Any, name: str) -> np.ndarray:
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = values.float() if values.element_size() < 4 else values
    matrix = np.asarray(values)
    if matrix.ndim != 2 or matrix.dtype.kind not in "biuf" or not np.isfinite(matrix).all():
        raise WorkbenchError(
            f"{name} has to be finite numbers of shape [input, width]; it is {list(matrix.shape)}."
        )
    return matrix
