"""The paper's two reference curves, and each density's distance to them."""

import numpy as np
from jaxtyping import Float
from scipy import stats

from dispersive_heads.density.distances import hellinger
from dispersive_heads.density.targets import binned

Truth = Float[np.ndarray, "bin"]
Densities = Float[np.ndarray, "point bin"]


def _great_circle(truth: Truth) -> tuple[Float[np.ndarray, "2 bin"], float]:
    """Among square roots, an orthonormal pair that starts at ignorance and turns to the truth, and by what angle."""
    start = np.full(len(truth), len(truth) ** -0.5)
    along = np.sqrt(truth) @ start
    across = np.sqrt(truth) - along * start
    size = float(np.linalg.norm(across))
    return np.stack([start, across / size if size > 1e-12 else 0 * across]), float(np.arctan2(size, along))


def _on_circle(basis: Float[np.ndarray, "2 bin"], angles: Float[np.ndarray, "point"]) -> Densities:
    return np.square(np.column_stack([np.cos(angles), np.sin(angles)]) @ basis)


def geodesic(truth: Truth, points: int) -> Densities:
    """The shortest path from ignorance to the truth, in even steps."""
    basis, angle = _great_circle(truth)
    return _on_circle(basis, np.linspace(0, angle, points))


def distance_to_geodesic(pdf: Densities, truth: Truth) -> Float[np.ndarray, "point"]:
    basis, angle = _great_circle(truth)
    along, across = basis @ np.sqrt(pdf).T
    return hellinger(pdf, _on_circle(basis, np.arctan2(across, along).clip(0, angle)))


def _gaussians(truth: Truth, log_sd: Float[np.ndarray, "point"]) -> Densities:
    weights = binned(stats.norm(truth @ (np.arange(len(truth)) + 0.5), np.exp(log_sd)[:, None]), len(truth))
    return weights / weights.sum(-1, keepdims=True)


def gaussian_submanifold(truth: Truth, points: int) -> Densities:
    """Gaussians at the truth's mean, from nearly flat to narrower than a bin."""
    return _gaussians(truth, np.linspace(np.log(2 * len(truth)), np.log(0.3), points))


def distance_to_gaussians(pdf: Densities, truth: Truth) -> Float[np.ndarray, "point"]:
    """The nearest of a grid in log sd, refined to the vertex of a parabola through it and its neighbours."""
    grid, step = np.linspace(np.log(0.02), np.log(1000 * len(truth)), 1000, retstep=True)
    overlap = np.sqrt(pdf) @ np.sqrt(_gaussians(truth, grid)).T
    nearest = overlap.argmax(1).clip(1, len(grid) - 2)
    left, middle, right = (overlap[np.arange(len(pdf)), nearest + shift] for shift in (-1, 0, 1))
    shift = (right - left) / np.maximum(2 * (2 * middle - left - right), 1e-300)
    return hellinger(pdf, _gaussians(truth, grid[nearest] + step * shift.clip(-1, 1)))
