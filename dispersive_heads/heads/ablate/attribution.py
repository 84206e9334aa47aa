"""Estimate every site's effect at once, from the gradient of the loss with respect to its gate."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from jaxtyping import Bool, Float, Int

from dispersive_heads.errors import InputError
from dispersive_heads.heads.ablate.loss import Loss
from dispersive_heads.lens import Gate, Probe, layers_of

PerSite = Float[np.ndarray, "prompt *grid"]


def gate_gradients(
    probe: Probe,
    gate: Gate,
    loss: Loss,
    points: Sequence[float | np.ndarray] = (0.0,),
    done: Callable[[int], object] = bool,
) -> Float[np.ndarray, "*grid prompt"]:
    """The gradient at each of `points`, which give one strength for all sites or one for each, averaged over them.

    At 0, the clean run, it predicts the one-site-at-a-time sweep. Over points spread from 0 to 1 it is the
    integrated gradient, which shares credit among sites that cover for each other.
    """
    shape = (len(probe.values), *gate.sites.shape)
    gradients = [differentiate(probe, gate, loss, np.broadcast_to(point, shape), done)[1] for point in points]
    return np.moveaxis(np.mean(gradients, axis=0), 0, -1)


def differentiate(
    probe: Probe, gate: Gate, loss: Loss, strengths: PerSite, done: Callable[[int], object] = bool
) -> tuple[Float[np.ndarray, "prompt n bin"], PerSite]:
    """The densities with each prompt's gates at these strengths, and the gradient of its loss with respect to them."""
    pdf, gradient = np.empty(loss.target.shape), np.empty(strengths.shape)

    def work(prompts: slice) -> None:
        own = torch.tensor(strengths[None, prompts].astype(np.float32), device=probe.adapter.device, requires_grad=True)
        with torch.enable_grad():
            log_pdf = probe.path.run(probe.start(prompts), gate.taps(prompts, own)).log_pdf
            gradient[prompts] = torch.autograd.grad(loss.part(prompts).to_minimise(log_pdf), own)[0][0].cpu().numpy()
        pdf[prompts] = log_pdf.detach().exp().cpu().numpy()
        if (failed := ~np.isfinite(gradient[prompts]).all(0)).any():
            raise InputError(
                f"the loss's gradient is not finite at layer {layers_of(gate.sites)[failed].max()} in "
                f"{probe.provenance['dtype']}; check the model's hooks, or use a wider dtype"
            )
        done(prompts.stop - prompts.start)

    probe.for_batches(work, gradients=True)
    return pdf, gradient


def ranks(scores: Float[np.ndarray, "*grid"]) -> Int[np.ndarray, "*grid"]:
    """0 for the highest score. NaN comes last."""
    return np.argsort(np.argsort(-scores, axis=None, kind="stable")).reshape(scores.shape)


def leading(scores: Float[np.ndarray, "*grid"], count: int) -> Bool[np.ndarray, "*grid"]:
    """The sites with the highest scores, never one whose score is NaN."""
    return (ranks(scores) < count) & ~np.isnan(scores)
