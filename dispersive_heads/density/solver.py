"""Fit a parametric account to many densities at once, by least Hellinger distance.

1. Score a grid over the whole parameter box. Densities that saw the same samples share its candidates.
2. Start from the best few local optima of the grid.
3. Refine them all together by damped Gauss-Newton steps on the square roots, inside the box.
4. Keep the best end point of each density, and note how loosely the density pins each of its parameters.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from dispersive_heads.density.kernel import normalised

STARTS = 4
# A grid optimum this far behind the best, in Hellinger distance, has not been seen to overtake it.
START_MARGIN = 0.05
MAX_STEPS = 150
# A start stops when it comes this near to a better one, or when a step promises this small a share of its loss.
SAME_BASIN = 0.05
CONVERGED = 1e-10
DIFFERENCE_STEP = 1e-6
# Two fits whose squared errors differ by less than this can change places when a float32 density is rounded anew.
ROUNDING_LOSS = 1e-6
# Elements in the summaries that are refined together, and in the candidates that are scored together.
REFINED_AT_ONCE = 2**16
SCORED_AT_ONCE = 2**20


@dataclass(frozen=True)
class Account:
    """A family of densities, given the samples seen."""

    axes: tuple[Float[Tensor, "point"], ...]
    """The grid along each parameter; its ends are the bounds."""
    summarise: Callable[[Int[np.ndarray, "prompt sample"], Int[np.ndarray, "n"]], Float[np.ndarray, "prompt n ..."]]
    """What the family needs to know of the first n samples."""
    weights: Callable[
        [Float[Tensor, "context ..."], Float[Tensor, "#context candidate parameter"]],
        Float[Tensor, "context candidate bin"],
    ]
    """Unnormalised densities, from summaries and parameters."""
    named: Callable[[Float[Tensor, "*batch parameter"]], dict[str, Float[Tensor, "*batch"]]]
    """The parameters by name, in the units that users read."""

    def density(
        self, summary: Float[Tensor, "context ..."], point: Float[Tensor, "context parameter"]
    ) -> Float[Tensor, "context bin"]:
        return normalised(self.weights(summary, point[:, None])[:, 0])

    def bounds(self, like: Tensor) -> tuple[Float[Tensor, "parameter"], Float[Tensor, "parameter"]]:
        lower, upper = (torch.stack([axis[end] for axis in self.axes]).to(like) for end in (0, -1))
        return lower, upper


class Solved(NamedTuple):
    parameters: Float[Tensor, "context case parameter"]
    slack: Float[Tensor, "context case parameter"]
    """How far each parameter can move, the others following, before the fit is worse by more than rounding."""
    fitted: Float[Tensor, "context case bin"]


def solve(
    account: Account,
    summaries: Float[Tensor, "context ..."],
    pdf: Float[Tensor, "context case bin"],
) -> Solved:
    """The best parameters for each density. A context is a list of samples, and its cases are densities that saw it."""
    contexts, cases, _ = pdf.shape
    parameters, fitted = pdf.new_empty(contexts, cases, len(account.axes)), torch.empty_like(pdf)
    slack = torch.empty_like(parameters)
    at_once = max(4, REFINED_AT_ONCE // summaries[0].numel())
    contexts_at_once = max(1, at_once // cases)
    for first in range(0, contexts, contexts_at_once):
        chunk = slice(first, first + contexts_at_once)
        summary, roots = summaries[chunk], pdf[chunk].sqrt()
        starts, distance = _grid_optima(account, summary, roots)
        for case in range(0, cases, at_once):
            part = slice(case, case + at_once)
            parameters[chunk, part], slack[chunk, part] = _best_refined(
                account, summary, roots[:, part], starts[:, part], distance[:, part]
            )
        fitted[chunk] = normalised(account.weights(summary, parameters[chunk]))
    return Solved(parameters, slack, fitted)


def _grid_optima(
    account: Account, summary: Float[Tensor, "context ..."], roots: Float[Tensor, "context case bin"]
) -> tuple[Float[Tensor, "context case start parameter"], Float[Tensor, "context case start"]]:
    grid = torch.cartesian_prod(*account.axes).reshape(-1, len(account.axes)).to(roots)
    summaries, targets = summary.float(), roots.float()
    overlaps = []
    for candidates in grid.float().split(max(4, SCORED_AT_ONCE // max(summary.numel(), roots[:, 0].numel()))):
        weights = account.weights(summaries, candidates[None])
        scale = weights.sum(-1).rsqrt_()
        overlaps.append(targets @ weights.sqrt_().mT * scale[:, None])
    overlap = torch.cat(overlaps, dim=-1).nan_to_num_(0.0)

    neighbourhood = overlap.unflatten(-1, [len(axis) for axis in account.axes])
    for axis in range(2, neighbourhood.ndim):
        line = neighbourhood.movedim(axis, -1)
        padded = torch.nn.functional.pad(line, (1, 1))
        neighbourhood = line.maximum(padded[..., 2:]).maximum(padded[..., :-2]).movedim(-1, axis)
    best, where = overlap.masked_fill(overlap < neighbourhood.flatten(2), -1).topk(STARTS)
    return grid[where], (1 - best).clamp(min=0).sqrt()


def _best_refined(
    account: Account,
    summary: Float[Tensor, "context ..."],
    roots: Float[Tensor, "context case bin"],
    starts: Float[Tensor, "context case start parameter"],
    distance: Float[Tensor, "context case start"],
) -> tuple[Float[Tensor, "context case parameter"], Float[Tensor, "context case parameter"]]:
    """The best end point and its slack."""
    context, case, start = (distance <= distance[..., :1] + START_MARGIN).nonzero(as_tuple=True)
    ends, losses = starts.clone(), torch.full_like(distance, torch.inf, dtype=roots.dtype)
    slack = torch.zeros_like(ends)
    ends[context, case, start], losses[context, case, start], slack[context, case, start] = _refine(
        account, summary[context], roots[context, case], starts[context, case, start], context * roots.shape[1] + case
    )
    least, winner = losses.min(-1, keepdim=True)
    best, own_slack = (each.take_along_dim(winner[..., None], dim=2) for each in (ends, slack))
    tied = losses <= least + ROUNDING_LOSS
    to_tied_optimum = ((ends - best).abs() * tied[..., None]).amax(2)
    return best[:, :, 0], own_slack[:, :, 0].maximum(to_tied_optimum)


def linearise(
    account: Account, summary: Float[Tensor, "problem ..."], point: Float[Tensor, "problem parameter"]
) -> tuple[Float[Tensor, "problem bin"], Float[Tensor, "problem parameter bin"]]:
    """The square root of the density at `point`, and its derivatives."""
    size = point.shape[-1]
    nudges = DIFFERENCE_STEP * torch.eye(size + 1, dtype=point.dtype, device=point.device)[:, 1:]
    roots = normalised(account.weights(summary, point[:, None] + nudges)).sqrt_()
    return roots[:, 0], (roots[:, 1:] - roots[:, :1]) / DIFFERENCE_STEP


def _refine(
    account: Account,
    summary: Float[Tensor, "problem ..."],
    target: Float[Tensor, "problem bin"],
    point: Float[Tensor, "problem parameter"],
    density: Int[Tensor, "problem"],
) -> tuple[Float[Tensor, "problem parameter"], Float[Tensor, "problem"], Float[Tensor, "problem parameter"]]:
    """Each start's end point, its squared error, and its slack within that basin."""
    lower, upper = account.bounds(point)
    identity = torch.eye(point.shape[-1], dtype=point.dtype, device=point.device)

    def products(at: Tensor) -> Float[Tensor, "problem parameter+1 parameter+1"]:
        """The squared error at [0, 0], the gradient below it, and the Gauss-Newton matrix in the rest."""
        root, jacobian = linearise(account, summary, at)
        rows = torch.cat([(root - target)[:, None], jacobian], dim=1)
        return rows @ rows.mT

    state = products(point)
    ends, losses, curvatures = point.clone(), state[:, 0, 0].clone(), state[:, 1:, 1:].clone()
    active = torch.arange(len(point), device=point.device)
    damping, stride = torch.full_like(losses, 1e-3), torch.ones_like(losses)
    # A density's starts are adjacent, so these are each start's rivals, or itself where it has fewer.
    rivals = (active[:, None] + torch.arange(1 - STARTS, STARTS, device=point.device)).clamp(0, len(point) - 1)
    rivals = torch.where(density[rivals] == density[:, None], rivals, active[:, None])
    for _ in range(MAX_STEPS):
        loss, gradient, curvature = state[:, 0, 0], state[:, 1:, 0], state[:, 1:, 1:]
        free = ~(((point <= lower) & (gradient > 0)) | ((point >= upper) & (gradient < 0)))
        ridge = damping * curvature.diagonal(dim1=1, dim2=2).mean(-1) + 1e-14
        system = curvature * (free[:, None] & free[:, :, None]) + ridge[:, None, None] * identity
        step = stride[:, None] * torch.linalg.solve_ex(system, -gradient * free).result
        step = step / step.abs().amax(-1, keepdim=True).clamp(min=1)
        promised = -(step * gradient).sum(-1)
        others = rivals[active]
        following = (losses[others] < loss[:, None]) & ((ends[others] - point[:, None]).abs().amax(-1) < SAME_BASIN)
        going = ((promised > CONVERGED * loss + 1e-20) & ~following.any(-1)).nonzero()[:, 0]
        if not len(going):
            break
        if len(going) < len(active):
            active, summary, target, point, state, damping, stride, step, promised = (
                each[going] for each in (active, summary, target, point, state, damping, stride, step, promised)
            )

        trial = (point + step).clamp(lower, upper)
        trial_state = products(trial)
        gained = state[:, 0, 0] - trial_state[:, 0, 0]
        better = gained > 0
        point = torch.where(better[:, None], trial, point)
        state = torch.where(better[:, None, None], trial_state, state)
        damping = torch.where(gained > promised / 4, damping / 5, damping * 4).clamp(min=1e-9)
        # Where the residual is large, Gauss-Newton overrates the curvature and crawls: lengthen steps that gain nearly
        # as much as a straight slope would.
        stride = torch.where(gained > 1.5 * promised, 2 * stride, torch.where(gained > promised / 2, stride, 1.0))

        ends[active], losses[active], curvatures[active] = point, state[:, 0, 0], state[:, 1:, 1:]
    flatness = torch.linalg.inv_ex(curvatures + 1e-12 * identity).inverse.diagonal(dim1=1, dim2=2)
    return ends, losses.nan_to_num(torch.inf), (ROUNDING_LOSS * flatness).sqrt()
