"""Coordinates whose distances reproduce given ones: classical scaling, with negative eigenvalues kept."""

import numpy as np
import xarray as xr
from jaxtyping import Float

# An eigenvalue this far below the largest is rounding.
NEGLIGIBLE = 1e-13


def embed_points(points: Float[np.ndarray, "point feature"]) -> xr.Dataset:
    """Where the distance is Euclidean between known points, no pairwise matrix is needed."""
    centred = points - points.mean(0)
    if len(centred) < centred.shape[1]:
        return _from_gram(centred @ centred.T)
    # NumPy's, not SciPy's: each has its own BLAS threads, which wait on each other when calls alternate.
    eigenvalues, axes = np.linalg.eigh(centred.T @ centred)
    order = _leading(eigenvalues)
    return _oriented(centred @ axes[:, order], eigenvalues[order])


def embed_squared_distances(squared: Float[np.ndarray, "point point"]) -> xr.Dataset:
    return _from_gram(-(squared - squared.mean(0) - squared.mean(1, keepdims=True) + squared.mean()) / 2)


def _from_gram(gram: Float[np.ndarray, "point point"]) -> xr.Dataset:
    eigenvalues, vectors = np.linalg.eigh(gram)
    order = _leading(eigenvalues)
    return _oriented(vectors[:, order] * np.sqrt(abs(eigenvalues[order])), eigenvalues[order])


def _leading(eigenvalues: Float[np.ndarray, "component"]) -> np.ndarray:
    size = abs(eigenvalues)
    return np.argsort(-size, kind="stable")[: (size > max(NEGLIGIBLE * size.max(), 1e-24)).sum()]


def _oriented(
    position: Float[np.ndarray, "point component"], eigenvalues: Float[np.ndarray, "component"]
) -> xr.Dataset:
    # Each axis points to its farthest point, or to the first of several that are equally far.
    size = abs(position)
    farthest = (size >= size.max(0) * (1 - 1e-6)).argmax(0)
    position *= np.sign(position[farthest, np.arange(len(eigenvalues))])
    return xr.Dataset(
        {
            "position": (("point", "component"), position),
            "eigenvalue": ("component", eigenvalues),
            "explained": ("component", abs(eigenvalues) / abs(eigenvalues).sum()),
            "imaginary": ("component", eigenvalues < 0),
        },
        coords={"point": np.arange(len(position)), "component": np.arange(len(eigenvalues))},
    )
