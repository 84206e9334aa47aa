"""The whole study, as `dispersive-heads run` makes it. Each stage is saved when it ends, and not made twice."""

import os
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import xarray as xr

import dispersive_heads as dh
from dispersive_heads.density.targets import Target
from dispersive_heads.errors import InputError
from dispersive_heads.format import Format
from dispersive_heads.heads.explain.programs import can_have_programs
from dispersive_heads.io.folder import Folder, claim
from dispersive_heads.lens import NoShares, Probe, open_probe, read_trajectory, rounding_noise, same_model_tolerance
from dispersive_heads.report.page import RESULTS
from dispersive_heads.report.sections import leading_heads
from dispersive_heads.report.write import write_report
from dispersive_heads.stats.wording import counted
from dispersive_heads.task import USUAL_LENGTHS, Task, default_target

# The circuit is tried under the first two of these that are not the study's own, and that the tokenizer can spell.
OTHER_SEPARATORS = {", ": "a comma and a space", "\n": "a newline", " ": "a space", ",": "a comma"}
OTHER_FORMATS = 2
LONG_LENGTHS = (100, 200)
SHOWN_HEADS = 8
SHOWN_SAMPLES = 100
ACCOUNT_LENGTHS = 16
# The clean run on this many samples is part of a folder's identity.
IDENTIFYING_SAMPLES = 8
PAPER_SD = 4.29


@dataclass(frozen=True)
class Sizes:
    """Prompts for each stage; 0 leaves it out."""

    samples: int
    trajectory: int
    sweep: int
    screen: bool
    search: int
    controls: int
    carry_over: int = 0
    correlation: int = 0
    slopes: int = 0
    formula: int = 0
    programs: int = 0
    tests: int = 0
    """Of the programs, and of what carries order and narrowing."""
    orders: int = 0
    wiring: int = 0
    """Of the circuit's edges, and of the density after each layer."""


FULL = Sizes(
    samples=200,
    trajectory=8,
    sweep=6,
    screen=False,
    search=64,
    controls=16,
    carry_over=16,
    correlation=96,
    slopes=32,
    formula=16,
    programs=48,
    tests=12,
    orders=4,
    wiring=16,
)
QUICK = Sizes(samples=100, trajectory=4, sweep=4, screen=True, search=6, controls=3)


def run_study(
    model: Any,
    out: str | os.PathLike,
    *,
    quick: bool,
    seed: int,
    samples: xr.Dataset | None = None,
    digits: int = 2,
    format: Format | None = None,
    tell: Callable[[str], None] = print,
    memory_gb: float | None = None,
) -> list[str]:
    """Returns the findings. The user's `samples` replace those of the trajectory and the sweep."""
    if samples is None:
        task = Task.drawn(default_target(digits), "identity", 2, lengths=IDENTIFYING_SAMPLES, format=format, seed=seed)
    else:
        length = min(IDENTIFYING_SAMPLES, samples.sizes["sample"])
        task = Task.given(samples, lengths=length, digits=digits, format=format, seed=seed)
    with open_probe(model, task, memory_gb=memory_gb) as probe:
        clean = read_trajectory(probe).assign_attrs(probe.provenance)
        tolerance = same_model_tolerance(clean, rounding_noise(probe))

    job = {"command": "run", "quick": quick, "seed": seed, "digits": digits, "dtype": probe.provenance["dtype"]}
    outputs = ["report.html", "sweep", *(f"{name}.{ending}" for name in RESULTS for ending in ("nc", "csv"))]
    with claim(out, job | {"format": asdict(task.format)}, clean, tolerance, outputs) as folder:
        study = _Study(model, probe, folder, QUICK if quick else FULL, memory_gb, tell)
        study.follow_and_sweep(samples)
        found = study.search()
        if found["does_task"]:
            study.verify(found)
            study.explain(found)
            study.trace(found)
        return write_report(folder.path)


@dataclass(frozen=True)
class _Study:
    model: Any
    probe: Probe
    """For its task, and for what it knows of the prompt."""
    folder: Folder
    sizes: Sizes
    memory_gb: float | None
    tell: Callable[[str], None]

    @property
    def _running(self) -> dict[str, Any]:
        """The options of every verb that runs the model."""
        return {"digits": self.probe.task.digits, "format": self.probe.task.format, "memory_gb": self.memory_gb}

    @property
    def _drawing(self) -> dict[str, Any]:
        """And of those that draw at random."""
        return self._running | {"seed": self.probe.task.seed}

    def _drawn(
        self, purpose: str, prompts: int, target: Target | None = None, longest: int = USUAL_LENGTHS[-1]
    ) -> xr.Dataset:
        task = self.probe.task
        target = default_target(task.digits) if target is None else target
        samples = Task.drawn(target, purpose, prompts, lengths=longest, seed=task.seed).samples
        return samples.isel(sample=slice(longest))

    def _scaled(self, low: float, high: float) -> tuple[float, float]:
        """From 100 bins to the task's."""
        unit = self.probe.task.bins / 100
        return low * unit, high * unit

    def follow_and_sweep(self, own: xr.Dataset | None) -> None:
        sizes, room = self.sizes, self.probe.room
        if own is None:
            centre, sd = self._scaled(50, PAPER_SD)
            target = dh.targets.gaussian(centre, max(1.0, sd), digits=self.probe.task.digits)
            followed = self._drawn("trajectory", sizes.trajectory, target, min(sizes.samples, room))
            swept = self._drawn("sweep", sizes.sweep)
        else:
            followed, swept, count = own.isel(sample=slice(room)), own, own.sizes["sample"]
            self.tell(
                f"Of each prompt's {counted(count, 'number')}, the trajectory uses {min(count, room):,}, as many "
                f"as fit the model, and the sweep the first {min(count, USUAL_LENGTHS[-1] + 1)}. The other stages draw "
                "their own."
            )
        self._describe(self.folder.reuse("trajectory", lambda: dh.extract(self.model, followed, **self._running)))
        parts = self.folder.path / "sweep"
        self.folder.reuse(
            "sweep", lambda: dh.sweep(self.model, swept, screen=sizes.screen, folder=parts, **self._drawing)
        )

    def _describe(self, run: xr.Dataset) -> None:
        fit = self.folder.reuse("fit", lambda: dh.fit_kernel(run))
        self.folder.reuse("schedule", lambda: dh.schedule(fit))
        first, unit, seen = run.isel(prompt=[0]), run.sizes["bin"] / 100, {"n": slice(1, None)}

        def embedding() -> xr.Dataset:
            classical = dh.estimators.kde(first, lambda n: unit * dh.estimators.paper_bandwidth(n))
            kernels = {"fitted KDE": fit.isel(prompt=[0]).sel(seen), "Gaussian KDE": classical.sel(seen)}
            return dh.inpca({"model": first, **kernels, "histogram": dh.estimators.histogram(first)})

        self.folder.reuse("inpca", embedding)
        lengths = np.unique(np.geomspace(1, int(run["n"].max()), ACCOUNT_LENGTHS).round().astype(int))
        self.folder.reuse("accounts", lambda: dh.compare_accounts(run.sel(n=lengths)).drop_vars("pdf"))

    def search(self) -> xr.Dataset:
        model, task = self.model, self.probe.task
        found = self.folder.reuse("heads", lambda: dh.find_heads(model, prompts=self.sizes.search, **self._drawing))
        if leaders := leading_heads(found, SHOWN_HEADS):
            everywhere = dh.targets.uniform(0, task.bins, digits=task.digits)
            shown = self._drawn("attention", 1, everywhere, min(SHOWN_SAMPLES, self.probe.room))
            self.folder.reuse("attention", lambda: dh.attention(model, shown, leaders, format=task.format))
        return found

    def verify(self, found: xr.Dataset) -> None:
        model, sizes, reuse = self.model, self.sizes, self.folder.reuse
        reuse("controls", lambda: dh.kernel_controls(model, found, prompts=sizes.controls, **self._drawing))
        if sizes.carry_over:
            reuse("carry-over", lambda: self._carry_over(found["circuit"]))
        if sizes.correlation:
            reuse("correlation", self._correlation)
            reuse("slopes", lambda: dh.dose_slopes(model, against="width", prompts=sizes.slopes, **self._drawing))

    def _correlation(self) -> xr.Dataset:
        samples = self._drawn("correlation", self.sizes.correlation)
        fit = dh.fit_kernel(dh.extract(self.model, samples, lengths=USUAL_LENGTHS, **self._running))
        activity = dh.head_activity(self.model, samples, **self._running)
        return dh.correlate(activity, fit, against="width", seed=self.probe.task.seed)

    def _carry_over(self, circuit: xr.DataArray) -> xr.Dataset:
        digits, prompts, scaled = self.probe.task.digits, self.sizes.carry_over, self._scaled
        modes = [dh.targets.gaussian(scaled(*centres), scaled(2, 5), digits=digits) for centres in ((20, 40), (60, 80))]
        flat = dh.targets.uniform(scaled(25, 45), scaled(55, 75), digits=digits)
        tasks: dict[str, dict[str, Any]] = {
            "uniform targets": {"samples": self._drawn("uniform targets", prompts, flat)},
            "bimodal targets": {"samples": self._drawn("bimodal targets", prompts, dh.targets.mixture(modes))},
        }
        if LONG_LENGTHS[-1] <= self.probe.room:
            long = self._drawn("long prompts", prompts // 2, longest=LONG_LENGTHS[-1])
            tasks["n = 100 and 200"] = {"samples": long, "lengths": LONG_LENGTHS}
        same_numbers = self._drawn("other formats", prompts)
        for name, format in self._other_formats(same_numbers).items():
            tasks[f"separated by {name}"] = {"samples": same_numbers, "format": format}
        options: dict[str, Any] = self._drawing | {"resample": False}
        results = [dh.evaluate_circuit(self.model, circuit, **options | task) for task in tasks.values()]
        names = xr.Variable("task", [*tasks])
        return xr.concat(results, names, data_vars="all", join="outer", combine_attrs="drop_conflicts")

    def _other_formats(self, samples: xr.Dataset) -> dict[str, Format]:
        own, found = self.probe.task.format, {}  # type: ignore[var-annotated]
        for separator, name in OTHER_SEPARATORS.items():
            if separator != own.separator and len(found) < OTHER_FORMATS:
                try:
                    dh.token_table(self.model, samples, lengths=USUAL_LENGTHS, format=replace(own, separator=separator))
                except InputError as error:
                    self.tell(f"The circuit is not tried with {name} between the numbers: {error}")
                else:
                    found[name] = replace(own, separator=separator)
        return found

    def explain(self, found: xr.Dataset) -> None:
        model, sizes, reuse, tree = self.model, self.sizes, self.folder.reuse, self.probe.tree
        if not sizes.formula:
            return
        varied = self._drawn("formula", sizes.formula, dh.targets.assorted(digits=self.probe.task.digits))
        averaged = reuse(
            "orders", lambda: dh.extract(model, varied, lengths=USUAL_LENGTHS, orders=sizes.orders, **self._drawing)
        )
        reuse("formula", lambda: dh.fit_formula(averaged))

        if tree.spelling.separator:
            reuse("order", lambda: dh.trace_order(model, prompts=sizes.tests, **self._drawing))
            orders = max(1, sizes.orders // 2)
            reuse("narrowing", lambda: dh.trace_narrowing(model, prompts=sizes.tests, orders=orders, **self._drawing))
        else:
            self.tell("Order and narrowing are not traced: in this format the separator is no token of its own.")

        heads = found["circuit"] & (found["kind"] == "dispersive")
        if heads.any() and can_have_programs(tree) and "writes_undefined" not in found.attrs:
            fitted_on, tried_on = self._drawn("programs", sizes.programs), self._drawn("program tests", sizes.tests)
            programs = reuse("programs", lambda: dh.fit_programs(model, heads, fitted_on, **self._running))
            options: dict[str, Any] = {"seed": self.probe.task.seed, "memory_gb": self.memory_gb}
            reuse("restored", lambda: dh.evaluate_programs(model, programs, tried_on, orders=sizes.orders, **options))
            reuse("dispersion", lambda: dh.dispersion_test(model, programs, tried_on, **options))

    def trace(self, found: xr.Dataset) -> None:
        model, prompts, reuse = self.model, self.sizes.wiring, self.folder.reuse
        if not prompts:
            return
        reuse(
            "depth", lambda: dh.layer_lens(model, self._drawn("depth", prompts), lengths=USUAL_LENGTHS, **self._drawing)
        )
        options: dict[str, Any] = {"seed": self.probe.task.seed, "memory_gb": self.memory_gb}
        try:
            reuse("wiring", lambda: dh.trace_circuit(model, found, prompts=prompts, **options))
        except NoShares as error:
            self.tell(f"The circuit's edges are not traced: {error}")
