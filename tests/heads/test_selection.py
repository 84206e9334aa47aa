"""The circuit search on losses written by hand, whose smallest circuit is known."""

from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import torch

import dispersive_heads as dh
from dispersive_heads import lens
from dispersive_heads.heads.ablate import mask, selection
from dispersive_heads.heads.ablate.reach import PricedReach
from dispersive_heads.heads.ablate.trial import Trial
from dispersive_heads.task import Task

SITES = 60
FAINT = torch.linspace(0.0002, -0.0002, SITES, dtype=torch.float64)


@dataclass(frozen=True)
class Toy:
    """A trial whose gain is a function of how far each site is on, times a factor for each prompt."""

    worth: object
    factors: np.ndarray
    shape = (SITES,)
    match = "truth"
    gate = done = loss = None
    prompts = property(lambda self: len(self.factors))
    probe = property(
        lambda self: SimpleNamespace(task=SimpleNamespace(seed=0), tree=SimpleNamespace(lengths=[4]), toy=self)
    )
    gain = property(lambda self: self.lost([np.ones(SITES)])[0])

    def part(self, prompts):
        return replace(self, factors=self.factors[prompts])

    def ablated(self, strengths):
        return (self.worth(torch.ones_like(FAINT)) - self.worth(1 - strengths)) * torch.from_numpy(self.factors)

    def cost(self, costs):
        return costs

    def lost(self, sets):
        return np.array([self.ablated(torch.tensor(each).double()) for each in sets])

    def kept(self, sets):
        return self.gain - self.lost([~each for each in sets])


@pytest.fixture
def circuit_of(monkeypatch):
    def differentiate(probe, gate, loss, strengths, done):
        strengths = torch.tensor(strengths, requires_grad=True)
        costs = probe.toy.ablated(strengths)
        return costs.detach().numpy(), torch.autograd.grad(costs.sum(), strengths)[0].numpy()

    for module in (mask, selection):
        monkeypatch.setattr(module, "differentiate", differentiate)
    factors = np.random.default_rng(0).uniform(0.5, 1.5, 64)
    asked = dict(selection.REQUIREMENTS)

    def circuit_of(worth, match):
        monkeypatch.setitem(selection.REQUIREMENTS, "truth", asked[match])  # a toy has no densities, and so no reach
        return np.flatnonzero(selection.select(Toy(worth, factors)).circuit).tolist()

    return circuit_of


def test_a_head_that_tempers_the_others_is_chosen_with_them(circuit_of):
    def worth(on):
        confidence = on[..., :4].sum(-1) * 0.4 - 0.6 * on[..., 4]
        return on[..., :4].mean(-1) - 2 * (confidence - 1).clamp(min=0) ** 2 + on @ FAINT

    assert circuit_of(worth, "truth") == [0, 1, 2, 3, 4]


def test_of_two_heads_that_cover_for_each_other_one_is_sufficient_and_both_are_necessary(circuit_of):
    def worth(on):
        return 0.7 * (1 - (1 - on[..., 0]) * (1 - on[..., 1])) + 0.3 * on[..., 2] + on @ FAINT

    assert circuit_of(worth, "model") in ([0, 2], [1, 2])
    assert circuit_of(worth, "truth") == [0, 1, 2]


@pytest.mark.parametrize(("weakest", "size"), [(0.05, 3), (0.2, 4)])
def test_a_head_that_the_rest_can_do_without_is_left_out_and_no_other(circuit_of, weakest, size):
    each = torch.tensor([0.4, 0.32 - weakest / 2, 0.28 - weakest / 2, weakest], dtype=torch.float64)
    assert circuit_of(lambda on: on[..., :4] @ each + on @ FAINT, "truth") == list(range(size))


@pytest.mark.parametrize("guess", [1, 7, 40, 100])
def test_the_search_finds_the_smallest_passing_size(guess):
    assert [selection._smallest(lambda size, k=k: size >= k, guess, 100) for k in range(1, 101)] == list(range(1, 101))


@pytest.mark.parametrize(("style", "separator"), [("digits", ","), ("whole", ","), ("whole+text", " ")])
def test_one_run_stands_for_all_blind_prompts_only_where_they_are_alike(style, separator):
    model = tiny.wrap(tiny.checkpoint("gpt2", style), tiny.CLASSES[0], tiny.tokenizer(style))
    samples, form = dh.targets.gaussian((25, 75), 5).sample(4, prompts=3), dh.Format(separator=separator)
    with lens.open_probe(model, Task.given(samples, lengths=[2, 4], format=form)) as probe:
        blind = Trial.begin(probe).blind
    each_run = dh.extract(model, samples, lengths=[2, 4], format=form, ablate=dh.Ablation(keep_only=True))
    np.testing.assert_allclose(blind, each_run.pdf, atol=1e-6)


def test_the_price_of_reach_follows_its_excess_and_is_charged_on_it():
    samples = dh.targets.gaussian(50, 2).sample(8, prompts=2)
    narrow, own, wide = (dh.estimators.kde(samples, width).sel(n=[4, 8]) for width in (4.0, 8.0, 16.0))
    free, priced = (PricedReach.against(own, np.full(2, price)) for price in (0.0, 0.5))
    assert np.sign([free.prices_after(run.pdf.values) for run in (narrow, own, wide)]).tolist() == [
        [sign] * 2 for sign in (-1, 0, 1)
    ]
    log_wide = torch.tensor(wide.pdf.values).log()
    assert free.to_minimise(log_wide) == pytest.approx(free.per_prompt(wide.pdf.values).sum())
    # Twice the bandwidth is about twice the reach, on each of two prompts at each of two lengths.
    assert priced.to_minimise(log_wide) - free.to_minimise(log_wide) == pytest.approx(2 * np.log(2), rel=0.15)
