"""The whole of `run`, every stage, on the planted model, and the report that each kind of run ends in."""

import base64
import io
import re
import shlex
from dataclasses import replace

import browser
import numpy as np
import pandas as pd
import planted
import pytest
import tiny

import dispersive_heads as dh
from dispersive_heads import study
from dispersive_heads.cli import main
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


@pytest.fixture(scope="module", params=["chromium"])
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
    assert len(said) <= 5 and " ".join(said).count("95% interval") <= 4
    assert all(re.search(r"\d+ (new )?prompts", text) for text in said if "95% interval" in text)
    assert said[0].startswith("This model does estimate a density") and "head 1.0." in said[2]
    assert any("The kernel is not shown to narrow" in text for text in said)
    assert "not on my heights.csv" in write_report(own)[0]
    (only,) = write_report(failing)
    assert only.startswith("This model does not estimate a density")


def downloaded(figure):
    address = figure.locator("a[download]").get_attribute("href")
    return pd.read_csv(io.BytesIO(base64.b64decode(address.partition("base64,")[2])))


def use_the_slider(page):
    figure = page.locator("#prediction figure")
    drawn = "plot => [[...plot._fullData[0].y], plot._fullLayout.yaxis.range]"
    before, limits = figure.locator(".plot").evaluate(drawn)
    figure.locator("input").focus()
    for key, n in (("Home", 0), ("ArrowRight", 1)):
        page.keyboard.press(key)
        assert figure.locator("output").inner_text() == str(n)
    after, limits_after = figure.locator(".plot").evaluate(drawn)
    assert after != before and limits_after == limits
    np.testing.assert_allclose(after, downloaded(figure).query("series == 'prediction' and n == 1").iloc[:, -1])


def follow_a_cell_to_its_card(page):
    cells = page.locator("figure[data-name=heads] .nsewdrag")
    cells.scroll_into_view_if_needed()
    box, (layer, head) = cells.bounding_box(), planted.LOOKER
    at = {"x": box["width"] * (layer + 0.5) / 2, "y": box["height"] * (1 - (head + 0.5) / planted.HEADS)}
    cells.click(position=at, force=True)
    page.locator("[id='head-1.6'] .gtitle", has_text="Head 1.6: dispersive").wait_for()
    page.keyboard.press("Home")  # the menu of cards now has the focus
    page.locator("[id='head-1.0']").wait_for()


@pytest.mark.parametrize("kind", ["folder", "quick", "own", "failing"])
def test_the_report_reads_and_works_from_a_file(running, kind, request):
    path = request.getfixturevalue(kind)
    with browser.opened(path / "report.html", running) as page:
        browser.settle(page)
        picture = page.locator("header .plot").bounding_box()
        assert picture["y"] + picture["height"] <= 800
        use_the_slider(page)
        if kind == "folder":
            follow_a_cell_to_its_card(page)
            page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
            page.locator("iframe").wait_for()
            browser.assert_views_drawn(page, 1)
        assert browser.crowded(page) == []
        page.set_viewport_size({"width": 640, "height": 800})
        assert browser.crowded(page) == []

        sections, figures = page.locator("section").count(), page.locator("figure").count()
        assert page.locator("section > .data").count() == page.locator("section > .conclusion:last-child").count()
        assert page.locator("section > .conclusion:last-child").count() == sections == page.locator("nav li li").count()
        assert page.locator("figure a[download]").count() == figures and not page.locator(".modebar-btn").count()
        lost = "[...document.querySelectorAll('a[href^=\"#\"]')].map(a => a.hash).filter(to => !window[to.slice(1)])"
        assert page.evaluate(lost) == []
        command = shlex.split(page.locator("main > pre").inner_text().splitlines()[-1])
        assert command[:4] == ["dispersive-heads", "run", "--out", str(path)]
        assert ("quick run" in page.locator("header").inner_text()) == ("--quick" in command) == (kind != "folder")
        if kind == "own":
            assert page.locator("#prediction .xtitle").text_content() == "height (cm)"
            assert "width (cm)" in page.locator("#kernel .annotation-text").all_text_contents()
