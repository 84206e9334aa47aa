"""The whole of `run`, every stage, on the planted model, and the report that each kind of run ends in."""

import base64
import io
import re
import shlex
import socket
from dataclasses import replace

import browser
import numpy as np
import pandas as pd
import planted
import pytest
import tiny
import xarray as xr

import dispersive_heads as dh
from dispersive_heads import study
from dispersive_heads.cli import main
from dispersive_heads.report import conclusions
from dispersive_heads.report.page import RESULTS
from dispersive_heads.report.write import write_report

FEWER = study.Sizes(
    samples=40,
    trajectory=3,
    sweep=4,
    screen=False,
    search=6,
    controls=4,
    carry_over=4,
    correlation=14,
    slopes=4,
    formula=8,
    programs=8,
    tests=4,
    orders=2,
    wiring=4,
)


FEWEST = replace(study.QUICK, samples=12, trajectory=2, sweep=2, search=FEWER.search, controls=FEWER.controls)


def run(folder, model, *options, reusing=None):
    """`reusing` is a folder of the same model and seed, whose search and controls need not be made twice."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(study, "FULL", FEWER)
        patch.setattr(study, "QUICK", FEWEST)
        patch.setattr(dh, "load_model", lambda *_, **__: model)
        for verb, name in {"find_heads": "heads", "kernel_controls": "controls"}.items() if reusing else ():
            patch.setattr(dh, verb, lambda *_, name=name, **__: dh.load(reusing / f"{name}.nc"))
        with pytest.raises(SystemExit, match="0"):
            main(["run", "--out", str(folder), *map(str, options)])
    return folder


@pytest.fixture(scope="module")
def model():
    return planted.build("digits+text")


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    return run(tmp_path_factory.mktemp("study") / "out", model)


@pytest.fixture(scope="module")
def quick(model, folder):
    return run(folder.with_name("quick"), model, "--quick", reusing=folder)


@pytest.fixture(scope="module")
def own(model, folder):
    heights = pd.DataFrame({"height (cm)": np.random.default_rng(0).normal(170, 6, 24)})
    heights.to_csv(file := folder.with_name("my heights.csv"), index=False)
    options = "--quick", "--samples", file, "--range", 150, 190, "--prompts", 2
    return run(folder.with_name("own"), model, *options, reusing=folder)


@pytest.fixture(scope="module")
def failing(tmp_path_factory):
    return run(tmp_path_factory.mktemp("failing") / "out", tiny.pair()[1], "--quick", "--digits", 1)


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def running(request):
    with browser.launched(request.param) as launched:
        yield launched


def test_every_stage_is_saved_with_its_model_and_finds_the_planted_head(folder):
    results = {name: dh.load(folder / f"{name}.nc") for name in RESULTS}
    assert len({each.weights_checksum for name, each in results.items() if name != "inpca"}) == 1
    assert results["sweep"]["rank"].sel(layer=1, head=0) == 1
    assert results["programs"].program.values.tolist() == ["1.0"]
    assert results["restored"].restored > 0.9
    assert results["formula"].follows_account and not results["formula"].narrows
    assert results["slopes"].slope.idxmin("head").sel(layer=1) == 0


def test_no_two_stages_share_a_prompt(folder):
    stages = ("trajectory", "sweep", "heads", "orders")
    starts = [tuple(prompt[:8]) for name in stages for prompt in dh.load(folder / f"{name}.nc").samples.values.tolist()]
    assert len(set(starts)) == len(starts)


def test_the_circuit_is_scored_under_two_other_formats(folder):
    table = pd.read_csv(folder / "carry-over.csv").set_index("task")
    # The planted heads count positions in threes, so they survive a separator of one token and not one of two.
    assert table.loc["separated by a newline", "kept"] > 0.8
    formats = table["does_task"].filter(like="separated")
    assert formats.to_dict() == {"separated by a comma and a space": False, "separated by a newline": True}


def test_the_finding_is_a_few_plain_sentences(folder, own, failing):
    said = write_report(folder)
    assert len(said) <= 6 and " ".join(said).count("95% interval") <= 4
    assert all(re.search(r"\d+ (new )?prompts", text) for text in said if "95% interval" in text)
    assert said[0].startswith("This model does estimate a density") and "head 1.0" in said[-1]
    assert any("The kernel is not shown to narrow" in text for text in said)
    assert "not on “my heights.csv”" in write_report(own)[0]
    (only,) = write_report(failing)
    assert only.startswith("This model does not estimate a density")


def test_every_conclusion_follows_its_verdict(folder):
    def said(conclude, name, verdicts):
        result = dh.load(folder / f"{name}.nc")
        settings = ({each: xr.full_like(result[each], value) for each in verdicts.split()} for value in (False, True))
        return [str(conclude(result.assign(setting))) for setting in settings]

    cases = [
        (conclusions.on_quality, "schedule", "worse_than_silverman"),
        (conclusions.on_kernel, "schedule", "narrows"),
        (conclusions.on_formula, "formula", "follows_account narrows earns"),
        (conclusions.on_accounts, "accounts", "beats_kernel"),
        (conclusions.on_circuit, "heads", "does_task"),
        (conclusions.on_head_kernels, "heads", "narrows"),
        (conclusions.on_sweep, "sweep", "confirmed"),
        (conclusions.on_narrowing, "narrowing", "narrows carries"),
        (conclusions.on_order, "order", "carries"),
        (conclusions.on_dispersion, "dispersion", "neighbours_widen neighbours_help"),
        (lambda test: conclusions.on_setting_the_width(test, None), "dispersion", "neighbours_widen"),
        (lambda slopes: conclusions.on_links(None, slopes), "slopes", "significant"),
    ]
    for case in cases:
        nothing, something = said(*case)
        assert "shown to" in nothing and "shown to" not in something, case


def test_the_browser_would_notice_an_error_and_a_request(running, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as own_server:
        address = f"http://127.0.0.1:{own_server.getsockname()[1]}/"
        (tmp_path / "page.html").write_text(f"<script>fetch({address!r}); missing()</script>")
        errors, requests = [], []
        with running.visiting((tmp_path / "page.html").as_uri(), errors, requests) as page:
            page.evaluate("() => new Promise(done => setTimeout(done, 500))")
    assert any("missing" in error for error in errors) and address in requests


def of_each(page, selector, value="textContent"):
    return page.evaluate(f"() => [...document.querySelectorAll({selector!r})].map(each => each.{value})")


def use_the_slider(page):
    def drawn():
        return [of_each(page, "#prediction .plot", part)[0] for part in ("data[0].y", "_fullLayout.yaxis.range")]

    before, limits = drawn()
    of_each(page, "#prediction input", "focus()")
    for key, n in (("Home", "0"), ("ArrowRight", "1")):
        page.keyboard.press(key)
        assert of_each(page, "#prediction output") == [n]
    after, limits_after = drawn()
    assert after != before and limits_after == limits
    (address,) = of_each(page, "#prediction a[download]", "href")
    table = pd.read_csv(io.BytesIO(base64.b64decode(address.partition("base64,")[2])))
    np.testing.assert_allclose(after, table.query("series == 'prediction' and n == 1").iloc[:, -1])


def follow_a_cell_to_its_card(page):
    cells, (layer, head) = "figure[data-name=heads] .nsewdrag", planted.LOOKER
    of_each(page, cells, "scrollIntoView({block: 'center'})")
    (box,) = of_each(page, cells, "getBoundingClientRect().toJSON()")
    page.mouse.click(
        box["x"] + box["width"] * (layer + 0.5) / 2, box["bottom"] - box["height"] * (head + 0.5) / planted.HEADS
    )
    browser.wait_for(page, "() => location.hash === '#head-1.6'")
    browser.settle(page)
    assert of_each(page, "#cards .choice:not([hidden]) .gtitle")[0].startswith("Head 1.6: dispersive")
    page.keyboard.press("Home")  # the menu of cards now has the focus
    assert of_each(page, "#cards .choice:not([hidden])", "id") == ["head-1.0"]


@pytest.mark.parametrize("kind", ["folder", "quick", "own", "failing"])
def test_the_report_reads_and_works_from_a_file(running, kind, request):
    path = request.getfixturevalue(kind)
    with browser.opened(path / "report.html", running) as page:
        browser.settle(page)
        assert of_each(page, "header .plot", "getBoundingClientRect().bottom")[0] <= 800
        use_the_slider(page)
        if kind == "folder":
            follow_a_cell_to_its_card(page)
            of_each(page, "details", "open = true")
            browser.assert_views_drawn(page, 1)
        assert browser.crowded(page) == []
        page.set_viewport_size({"width": 640, "height": 800})
        assert browser.crowded(page) == []

        sections = of_each(page, "section:has(> .data):has(> .conclusion:last-child)", "id")
        assert [f"#{name}" for name in sections] == of_each(page, "nav li li a", "hash")
        assert {to[1:] for to in of_each(page, "a[href^='#']", "hash")} <= set(of_each(page, "[id]", "id"))
        assert not of_each(page, "figure:not(:has(a[download])), .modebar-btn")
        command = shlex.split(of_each(page, "main > pre")[0].splitlines()[-1])
        assert command[:4] == ["dispersive-heads", "run", "--out", str(path)]
        assert ("quick run" in of_each(page, "header .note")[0]) == ("--quick" in command) == (kind != "folder")
        if kind == "own":
            assert of_each(page, "#prediction .xtitle") == ["height (cm)"]
            assert "width (cm)" in of_each(page, "#kernel .annotation-text")
