"""Whatever part of a result a figure is given, it draws that part or says what is wrong."""

import functools

import numpy as np
import pytest

import dispersive_heads as dh

RUN = dh.estimators.kde(dh.targets.gaussian(50, 6).sample(12, prompts=3), 4, kernel=1.0, lengths=[0, 2, 4, 8])
RESULTS = {
    "density": lambda run: run,
    "schedule": dh.fit_kernel,
    "kernel": dh.fit_kernel,
    "scores": dh.score,
    "calibration": dh.score,
    "accounts": lambda run: dh.compare_accounts(run, "digit_counts"),
}


@functools.cache
def result(name):
    return RESULTS[name](RUN)


def drawn(name, given):
    return np.concatenate([np.r_[trace.x, trace.y] for trace in getattr(dh.plot, name)(given).data])


@pytest.mark.parametrize("name", RESULTS)
def test_a_scalar_selection_or_another_order_draws_the_same(name):
    whole = result(name).drop_vars("observed_pdf", errors="ignore")  # spares fitting a null for each figure
    for label, value in (("prompt", 1), ("n", 4)):
        np.testing.assert_allclose(drawn(name, whole.sel({label: value})), drawn(name, whole.sel({label: [value]})))
    np.testing.assert_allclose(drawn(name, whole.sortby("n", ascending=False)), drawn(name, whole))
    np.testing.assert_allclose(drawn(name, whole.transpose()), drawn(name, whole))


@pytest.mark.parametrize("name", RESULTS)
def test_a_mean_is_drawn_only_where_it_means_something(name):
    with pytest.raises(dh.InputError):
        drawn(name, result(name).mean("n"))
    if name in ("scores", "accounts"):
        mean, whole = (getattr(dh.plot, name)(each).data[-1].y for each in (result(name).mean("prompt"), result(name)))
        np.testing.assert_allclose(mean, whole)
    else:
        with pytest.raises(dh.InputError, match="averaged"):
            drawn(name, result(name).mean("prompt"))


@pytest.mark.parametrize("name", ["schedule", "kernel", "scores", "accounts"])
def test_no_samples_seen_is_nothing_to_draw(name):
    with pytest.raises(dh.InputError, match="at n = 0"):
        drawn(name, RESULTS[name](RUN.sel(n=[0])))


def test_densities_are_overlaid_at_their_shared_lengths_if_their_samples_agree():
    counts = dh.estimators.histogram(RUN).sel(n=[2, 4, 5])
    figure = dh.plot.density({"kernel": RUN, "counts": counts}, prompt=1)
    assert [step.label for step in figure.layout.sliders[0].steps] == ["2", "4"]
    for trace, run in zip(figure.data, (RUN, counts), strict=False):
        np.testing.assert_allclose(trace.y, run.pdf.sel(prompt=1, n=4))
    np.testing.assert_allclose(dh.plot.density(RUN, n=2).data[0].y, RUN.pdf.sel(prompt=0, n=2))
    with pytest.raises(dh.InputError, match="different samples"):
        dh.plot.density({"one": RUN, "other": RUN.assign(samples=RUN.samples + 1)})
    with pytest.raises(dh.InputError, match="n 3 does not exist"):
        dh.plot.density(RUN, n=3)


@pytest.mark.parametrize(("heading", "unit"), [("height (cm)", "cm"), ("t [s]", "s"), ("price", "units of price")])
def test_axes_carry_the_users_heading_and_unit(heading, unit):
    fit = result("kernel").assign_attrs(value_range=np.array([0.0, 5.0]), value_name=heading)
    assert dh.plot.density(fit).layout.xaxis.title.text == heading
    assert dh.plot.kernel(fit).layout.xaxis.title.text == f"offset from a sample ({unit})"


def test_a_rival_is_said_to_win_only_on_densities_of_its_own_kind():
    run = dh.estimators.kde(dh.targets.gaussian(50, 6).sample(8, prompts=6), 4, lengths=[4, 6, 8])
    plain = dh.compare_accounts(run, ["kernel_with_floor", "digit_counts"])
    assert not plain.beats_kernel.any() and plain.loses_to_kernel.values.tolist() == [False, False, True]
    floored = dh.compare_accounts(run.assign(pdf=0.7 * run.pdf + 0.003), "kernel_with_floor")
    assert floored.beats_kernel.values.tolist() == [False, True]


def test_one_account_is_drawn_and_one_component_is_refused():
    assert len(dh.plot.accounts(result("accounts").sel(account="kernel")).data) == 1
    with pytest.raises(dh.InputError, match="pass it whole"):
        dh.plot.inpca(dh.inpca(RUN).sel(component=0))
