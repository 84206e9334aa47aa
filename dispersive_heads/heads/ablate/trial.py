"""Prompts with their clean run and mean replacements at hand, on which sets of sites are tried by exact ablation."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import xarray as xr
from jaxtyping import Bool, Float

from dispersive_heads.heads.ablate.cells import run_cells
from dispersive_heads.heads.ablate.loss import Loss
from dispersive_heads.lens import Ablation, Gate, Probe, Sites, head_sites, read_trajectory
from dispersive_heads.progress import progress_bar
from dispersive_heads.stats.streams import stream

SiteSet = Bool[np.ndarray, "*grid"]
"""Which of a trial's sites belong to a set."""


@contextmanager
def counting_runs(label: str, expected: int, progress: bool) -> Iterator[Callable[[int], None]]:
    """A trial's `done`, which moves a bar. The runs are not all known beforehand, so the total gives way."""
    with progress_bar(label, expected, "run", progress) as bar:

        def done(count: int) -> None:
            bar.total = max(bar.total, bar.n + count)
            bar.update(count)

        yield done
        bar.total = bar.n


@dataclass(frozen=True, eq=False)
class Trial:
    probe: Probe
    gate: Gate
    clean: xr.Dataset
    done: Callable[[int], object]
    """Is told how many prompts each run took."""
    match: str = "truth"
    """What the loss is measured against: the truth, or the `model`'s own densities."""
    method: str = "mean"
    known_blind: Float[np.ndarray, "prompt n bin"] | None = None

    @classmethod
    def begin(cls, probe: Probe, done: Callable[[int], object] = bool, sites: Sites | None = None) -> "Trial":
        """By default the sites are all heads, by layer and head."""
        Loss.of(probe.samples)  # refuses a task with nothing to score, before any run
        sites = head_sites(probe.adapter.layers, probe.adapter.heads) if sites is None else sites
        return cls(probe, Gate.over(probe, sites, Ablation(seed=probe.task.seed)), read_trajectory(probe), done)

    def part(self, prompts: slice | np.ndarray) -> "Trial":
        """On some of the prompts, with no new run."""
        clean = self.clean.isel(prompt=prompts)
        return replace(self, probe=self.probe.part(prompts), clean=clean, known_blind=self.blind[prompts])

    def matching(self, match: str) -> "Trial":
        return replace(self, match=match, known_blind=self.blind)

    def resampling(self) -> "Trial":
        """With one donor for each prompt in place of the donors' mean. Such a trial cannot be cut into parts."""
        gate = Gate.over(self.probe, self.sites, Ablation(method="resample", seed=self.probe.task.seed))
        return replace(self, gate=gate, method="resample", known_blind=None)

    @property
    def samples(self) -> xr.Dataset:
        return self.probe.samples

    @property
    def sites(self) -> Sites:
        return self.gate.sites

    @property
    def shape(self) -> tuple[int, ...]:
        return self.sites.shape

    @property
    def prompts(self) -> int:
        return len(self.probe.values)

    @cached_property
    def loss(self) -> Loss:
        # The rise in the cross-entropy to the model's own densities is the KL divergence from them.
        return Loss("kl", self.clean["pdf"].values) if self.match == "model" else Loss.of(self.samples)

    @cached_property
    def clean_loss(self) -> Float[np.ndarray, "prompt"]:
        return self.loss.per_prompt(self.clean["pdf"].values)

    def pdfs(
        self, strengths: Sequence[Float[np.ndarray, "..."]], gate: Gate | None = None
    ) -> Float[np.ndarray, "cell prompt n bin"]:
        """One run for each setting of the sites, which may have a prompt axis first. True or 1 ablates."""
        gate, prompts = gate or self.gate, self.prompts
        by_prompt = any(each.ndim > gate.sites.ndim for each in strengths)
        shape = (prompts if by_prompt else 1, *gate.sites.shape)
        cells = np.array([np.broadcast_to(each, shape) for each in strengths], dtype=float)
        pdf, _ = run_cells(self.probe, gate, cells, self.clean["pdf"].values)
        self.done(len(cells) * prompts)
        return pdf

    def as_result(self, dimension: str, pdf: Float[np.ndarray, "cell prompt n bin"]) -> xr.Dataset:
        return self.samples.assign(pdf=((dimension, "prompt", "n", "bin"), pdf))

    @cached_property
    def blind(self) -> Float[np.ndarray, "prompt n bin"]:
        """The densities with every site ablated."""
        if self.known_blind is not None:
            return self.known_blind
        if self.prompts > 1 and self._blind_to_the_samples():
            first = replace(self, probe=self.probe.part(slice(1)), clean=self.clean.isel(prompt=slice(1)))
            return first.blind.repeat(self.prompts, axis=0)
        return self.pdfs([np.ones(self.shape)])[0]

    def _blind_to_the_samples(self) -> bool:
        """Whether all prompts then get one density: nothing reaches a row that predicts but its own token."""
        adapter, tree = self.probe.adapter, self.probe.tree
        every_head = sum(site.kind == "head" for site in self.sites.flat) == adapter.layers * adapter.heads
        only_heads_mix = len(adapter.attention_layers) == adapter.layers and not self.probe.has_user_hooks
        predicting = tree.tokens(self.probe.values)[:, tree.readers]
        return every_head and only_heads_mix and self.method == "mean" and bool((predicting == predicting[0]).all())

    @cached_property
    def gain(self) -> Float[np.ndarray, "prompt"]:
        """The loss with every site ablated, minus the clean loss."""
        return self.cost(self.blind[None])[0]

    def cost(self, pdf: Float[np.ndarray, "cell prompt n bin"]) -> Float[np.ndarray, "cell prompt"]:
        return self.loss.per_prompt(pdf) - self.clean_loss

    def kept(self, sets: Sequence[SiteSet]) -> Float[np.ndarray, "cell prompt"]:
        """The gain that is left with only these sites."""
        return self.gain - self.lost([~each for each in sets])

    def lost(self, sets: Sequence[SiteSet]) -> Float[np.ndarray, "cell prompt"]:
        """The gain that is lost without these sites."""
        return self.cost(self.pdfs(sets))

    def layer_matched(self, chosen: SiteSet) -> Bool[np.ndarray, "prompt *grid"]:
        """A random set like `chosen` for each prompt."""
        return layer_matched(self.sites, chosen, self.prompts, self.probe.task.seed)


def layer_matched(sites: Sites, chosen: SiteSet, count: int, seed: int) -> Bool[np.ndarray, "count *grid"]:
    """Random sets with as many heads in each layer, and as many MLPs in all, from the others as far as those go."""
    chosen = chosen.ravel()
    order = stream(seed, "matched").random((count, chosen.size)) + chosen
    groups = np.array([site.kind if site.head is None else f"{site.kind} {site.layer}" for site in sites.flat])
    matched = np.empty(order.shape, dtype=bool)
    for group in np.unique(groups):
        members = groups == group
        matched[:, members] = order[:, members].argsort(-1).argsort(-1) < chosen[members].sum()
    return matched.reshape(count, *sites.shape)
