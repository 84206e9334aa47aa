"""Is the heads' dispersion the model's kernel? Edit their programs, predict what follows, and measure it."""

from typing import Any

import numpy as np
import torch
import xarray as xr
from jaxtyping import Float
from scipy import optimize

from dispersive_heads.density.fit import fit_kernel
from dispersive_heads.density.formula.evaluation import formula_pdf
from dispersive_heads.density.formula.search import Numbers, Problem, best_fit, curvature_at, refit
from dispersive_heads.density.formula.terms import CORE
from dispersive_heads.density.kernel import log_width
from dispersive_heads.density.samples import Lengths, Samples, as_trajectory
from dispersive_heads.errors import InputError
from dispersive_heads.heads.ablate.loss import Loss
from dispersive_heads.heads.explain.edits import edit_programs
from dispersive_heads.heads.explain.restoring import task_for
from dispersive_heads.heads.explain.written import token_tables
from dispersive_heads.lens import (
    Probe,
    as_programs,
    log_density,
    open_probe,
    program_gate,
    read_trajectory,
    run_programs,
)
from dispersive_heads.progress import progress_bar
from dispersive_heads.provenance import recorded
from dispersive_heads.stats.intervals import jackknife_interval, mean_interval, with_interval
from dispersive_heads.stats.streams import stream
from dispersive_heads.torch_state import standard_torch

EDITS: dict[str, dict[str, Any]] = {
    "none": {},
    "writes no neighbours": {"writes": 0},
    "writes control": {"writes": 0, "scrambled": True},
    "writes half as wide": {"writes": 0.5},
    "writes twice as wide": {"writes": 2},
    "looks no neighbours": {"looks": 0},
    "looks control": {"looks": 0, "scrambled": True},
    "looks half as wide": {"looks": 0.5},
    "looks twice as wide": {"looks": 2},
    "sink doubled": {"sink": np.log(2)},
}
SOURCES = ("writes", "looks")
QUANTITIES = ("kernel_width", "pseudo_count")
LEAST_PROMPTS = 4
FOLDS = 8
UNIFORM_PROMPTS = 32
# How far an edit may move the logarithm of a quantity.
REACH = 5.0
# In nats, and as a factor. Prompts that agree exactly make any trifle significant.
LEAST_COST = 0.005
LEAST_NARROWING = 0.95


@standard_torch()
def dispersion_test(
    model: Any,
    programs: xr.Dataset,
    samples: Samples,
    *,
    lengths: Lengths | None = None,
    seed: int = 0,
    memory_gb: float | None = None,
    progress: bool = True,
) -> xr.Dataset:
    """The model with its programs edited in nine ways, each against the same model with them as they are.

    This speaks of the heads only as far as their programs stand in for them; see `evaluate_programs`.

    Args:
        programs: From `fit_programs`, on this model. Prompts that they were fitted on are left out.
        lengths: By default 4, 8, 16 and 32, as far as the samples go.
        seed: Draws the controls.
        model, samples, memory_gb, progress: As in `extract`.

    Returns:
        By `edit`: `loss_change`, and `width_factor` on the fitted width. The core formula's kernel width and
        pseudo-count as `number[origin, edit, quantity]`, and as `factor` on the unedited ones. Their origin is
        "measured", or "predicted" from the programs alone, with no run of the model. They are NaN where
        the fitted kernel is level, with all the prompts or without a fold of them.

        By `source`, writes or looks: `loss_beyond_control` and `kernel_beyond_control` set the removal of the
        neighbours against its control. The verdicts are `neighbours_help`, if it costs clearly more loss, and
        `neighbours_widen`, if it leaves the formula's kernel clearly narrower than both the control and no edit do.
        `neighbours_left` is the share of the written neighbours that the heads were unable to drop.

    Raises:
        InputError: As `evaluate_programs`; with under 4 prompts; or at length 0.
    """
    programs = as_programs(programs)
    task = task_for(programs, samples, lengths, seed)
    if len(task.values) < LEAST_PROMPTS or 0 in (task.lengths or ()):
        raise InputError(f"the test needs at least {LEAST_PROMPTS} prompts, and lengths above 0")
    edited = [edit_programs(programs, **edit, seed=seed) for edit in EDITS.values()]
    with open_probe(model, task, memory_gb=memory_gb) as probe:
        loss, gates = Loss.of(probe.samples), [program_gate(probe, each) for each in edited]
        predicted = [_programs_alone(each, probe) for each in edited]
        measured = []
        with progress_bar("edits", len(gates), "edit", progress) as bar:
            for gate in gates:
                measured.append(read_trajectory(probe, gate)["pdf"].values)
                bar.update()

    pdf = xr.Variable(("edit", "prompt", "n", "bin"), np.array(measured))
    losses = loss.per_prompt(pdf.values)
    log_widths = log_width(fit_kernel(probe.samples.assign(pdf=pdf))["width"].values).mean(-1)
    logs = np.stack([_core_numbers(probe.samples, each) for each in (measured, predicted)], axis=1)

    def on_log_scale(values: Float[np.ndarray, "fit ..."]) -> Any:
        return jackknife_interval(values[0], values[1:], len(task.values)).map(np.exp)

    removed, control = (
        [list(EDITS).index(f"{each} {edit}") for each in SOURCES] for edit in ("no neighbours", "control")
    )
    log_kernel = logs[:, 0, :, QUANTITIES.index("kernel_width")]
    extra_loss, narrower = (
        mean_interval(losses[removed] - losses[control]),
        on_log_scale(log_kernel[:, removed] - log_kernel[:, control]),
    )
    narrower_than_unedited = on_log_scale(log_kernel[:, removed] - log_kernel[:, :1]).high < 1
    costs_loss = mean_interval(losses[removed] - losses[0]).low > 0
    dims = ("origin", "edit", "quantity")
    result = xr.Dataset(
        with_interval("loss_change", ("edit",), mean_interval(losses - losses[0]))
        | with_interval("width_factor", ("edit",), mean_interval(log_widths - log_widths[0]).map(np.exp))
        | with_interval("number", dims, on_log_scale(logs))
        | with_interval("factor", dims, on_log_scale(logs - logs[:, :, :1]))
        | with_interval("loss_beyond_control", ("source",), extra_loss)
        | with_interval("kernel_beyond_control", ("source",), narrower)
        | {
            "loss": ((), losses[0].mean()),
            "neighbours_left": ((), _neighbours_left(programs, edited[removed[0]])),
            "neighbours_help": ("source", costs_loss & (extra_loss.low > 0) & (extra_loss.value >= LEAST_COST)),
            "neighbours_widen": (
                "source",
                narrower_than_unedited & (narrower.high < 1) & (narrower.value < LEAST_NARROWING),
            ),
        },
        {
            "edit": list(EDITS),
            "origin": ["measured", "predicted"],
            "quantity": list(QUANTITIES),
            "source": list(SOURCES),
        },
    )
    return recorded(result, probe.provenance, programs=programs["program"].values)


def _neighbours_left(programs: xr.Dataset, without: xr.Dataset) -> float:
    """The root mean square of the written kernels beside their peaks, after the removal over before it."""
    before, after = (
        np.concatenate([table.kernel[:, table.offsets != 0].ravel() for table in token_tables(each)])
        for each in (programs, without)
    )
    return float(np.linalg.norm(after) / max(float(np.linalg.norm(before)), 1e-12))


def _programs_alone(programs: xr.Dataset, probe: Probe) -> Float[np.ndarray, "prompt n bin"]:
    """The density whose logits are the programs' direct effects, less their mean on uniform samples.

    That mean is what mean ablation leaves, and the rest of the model is taken to cancel it.
    """
    tree, to_logits = probe.tree, torch.tensor(programs["to_logits"].values)
    uniform = stream(probe.task.seed, "uniform").integers(probe.task.bins, size=(UNIFORM_PROMPTS, tree.samples))
    own, blank = (
        (run_programs(programs, tree, values)[:, :, tree.readers.ravel()] @ to_logits).sum(1)
        for values in (probe.values, uniform)
    )
    return log_density(tree.trie, (own - blank.mean(0)).unflatten(1, tree.readers.shape)).exp().numpy()


def _core_numbers(samples: xr.Dataset, by_edit: list[np.ndarray]) -> Float[np.ndarray, "fit edit quantity"]:
    """As logarithms: from all the prompts first, and then without each fold of them.

    The core's numbers can make up for one another, and a few prompts do not pin them down. So all are fitted
    without an edit, and under each edit only the two quantities move.
    """
    problems = [Problem.of(as_trajectory(samples.assign(pdf=(("prompt", "n", "bin"), pdf)))) for pdf in by_edit]
    unedited = best_fit(problems[0], CORE)
    curvature, folds = curvature_at(problems[0], CORE, unedited), np.arange(samples.sizes["prompt"]) % FOLDS
    found = []
    for used in (folds >= 0, *(folds != fold for fold in np.unique(folds))):
        held = refit(problems[0].of_prompts(used), CORE, unedited, curvature)
        found.append([_two_quantities(problem.of_prompts(used), held) for problem in problems])
    # What one fold leaves undetermined has no interval, and would pass for certain.
    return np.where(np.isnan(found).any(0), np.nan, found)


def _two_quantities(problem: Problem, held: Numbers) -> Float[np.ndarray, "quantity"]:
    start, roots = np.log([held[name] for name in QUANTITIES]), np.sqrt(problem.pdf)

    def residuals(logs: np.ndarray) -> np.ndarray:
        numbers = held | dict(zip(QUANTITIES, np.exp(logs).tolist(), strict=True))
        return (np.sqrt(formula_pdf(numbers, problem.counts)) - roots).ravel()

    logs = optimize.least_squares(residuals, start, bounds=(start - REACH, start + REACH), xtol=1e-4).x
    # A kernel this wide is level, and then neither number says anything.
    is_level = np.exp(logs[QUANTITIES.index("kernel_width")]) > problem.pdf.shape[-1] / 2
    return np.full_like(logs, np.nan) if is_level else logs
