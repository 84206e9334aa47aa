import re

import browser
import numpy as np
import pandas as pd
import planted
import pytest
import tiny

import dispersive_heads as dh
from dispersive_heads.report.figure_table import figure_table
from dispersive_heads.report.page import _prose
from dispersive_heads.report.write import page_of, write_report

HOSTILE = "</script><b>bold</b><script>window.injected=1</script>"


@pytest.fixture(scope="module")
def results():
    model = planted.build()
    model.cfg.model_name = HOSTILE
    samples = dh.targets.gaussian((30, 70), 5).sample(8, prompts=12)
    run = dh.extract(model, samples)
    fit, found, activity = dh.fit_kernel(run), dh.find_heads(model, prompts=6), dh.head_activity(model, samples)
    return {
        "trajectory": run,
        "fit": fit,
        "inpca": dh.inpca({HOSTILE: run.sel(prompt=0)}),
        "accounts": dh.compare_accounts(run.sel(n=[2, 8])),
        "sweep": dh.sweep(model, samples.isel(prompt=[0, 1]), metric={"=1+1": lambda run: run.format_mass}),
        "heads": found,
        "controls": dh.kernel_controls(model, found, prompts=2),
        "correlation": dh.correlate(activity, fit),
        "attention": dh.attention(model, samples, [planted.LOOKER]),
        "activity": activity,
    }


@pytest.fixture(scope="module")
def folder(results, tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    for name, result in results.items():
        dh.save(result, folder / f"{name}.nc")
    write_report(folder)
    return folder


def test_the_report_draws_offline_and_keeps_text_as_text(folder, results):
    with browser.opened(folder / "report.html") as page:
        assert [fault for fault in browser.crowded(page) if "overlaps" in fault] == []
        assert page.locator("h1").inner_text().endswith(HOSTILE)
        assert HOSTILE in page.locator(".legendtext").all_text_contents()
        assert page.get_by_text("Head 1.0: dispersive, in the circuit").is_visible()


def test_only_the_names_of_heads_are_linked():
    text = "From head 5.1, 0.060 nats; heads 1.0, 2.3 and 4.10; dispersive-heads 0.2.0; a width of 7.2."
    assert re.findall(r"#head-([\d.]+)", _prose(has_cards=True)(text)) == ["5.1", "1.0", "2.3", "4.10"]


def test_what_extract_and_fit_wrote_is_reported_under_any_name(results, tmp_path):
    for name, said in (("trajectory", "These results are too few"), ("fit", "The kernel is not shown to narrow")):
        dh.save(results[name].isel(prompt=[0, 1]), file := tmp_path / f"my {name}.nc")
        assert write_report(file)[-1].startswith(said)
        assert 'id="prediction"' in page_of(file).read_text("utf-8")
    dh.save(results["sweep"], tmp_path / "other.nc")
    with pytest.raises(dh.InputError, match="not from `extract` or `fit`"):
        write_report(tmp_path / "other.nc")


def test_a_figures_table_holds_its_points_and_their_intervals(results):
    found = results["heads"]
    rows = figure_table(dh.plot.circuit(found)).query("panel == 'lost without them'").set_index("series")
    curve, point = rows.loc[["leading heads"]], rows.loc["the circuit"]
    np.testing.assert_allclose(
        curve[["heads", "low", "high"]].T, [found["size"], found.lost_by_size_low, found.lost_by_size_high]
    )
    np.testing.assert_allclose([point["low"], point["high"]], [found.lost_low, found.lost_high])
    cells = figure_table(dh.plot.head_map(found)).dropna(subset="value").set_index(["layer", "head"])["value"]
    np.testing.assert_allclose(cells.sort_index(), found.attribution.values.ravel())


def test_tables_hold_the_results_and_no_formula(folder, results):
    table = pd.read_csv(folder / "sweep.csv")
    assert "'=1+1" in table.columns
    assert table["cross_entropy"][0] == pytest.approx(float(results["sweep"].effect[..., 0].max()), rel=1e-5)
    assert pd.read_csv(folder / "heads.csv")["circuit"].sum() == results["heads"].circuit.sum()


def test_two_long_attention_views_share_a_page_and_tokens_stay_text(tmp_path):
    model = tiny.wrap(tiny.checkpoint(max_position_embeddings=1024), tiny.CLASSES[0])
    patterns = dh.attention(model, dh.targets.gaussian().sample(200), [(0, 0), (1, 1), (2, 2), (2, 3)])
    patterns["text"] = patterns.text.astype(object).where(patterns.token != 1, HOSTILE)
    views = [dh.plot.attention(patterns, weighted=True), dh.plot.attention(patterns, head="2.3")]
    assert all(len(view.html.encode()) < 5e6 for view in views)
    (tmp_path / "page.html").write_text(
        "<!doctype html><meta charset='utf-8'>" + "".join(view.html for view in views), "utf-8"
    )
    with browser.opened(tmp_path / "page.html") as page:
        browser.assert_drawn(page, figures=0, views=2)
        assert not page.frames[1].evaluate("window.injected")
        assert HOSTILE in page.frames[1].locator("body").inner_text()
        assert page.frames[1].locator("#head option").all_inner_texts() == ["0.0", "1.1", "2.2", "2.3"]
        picture = page.frames[1].locator("canvas").first
        before = picture.evaluate("canvas => canvas.toDataURL()")
        page.frames[1].locator("#head").select_option(index=1)
        browser.assert_views_drawn(page, 2)
        assert picture.evaluate("canvas => canvas.toDataURL()") != before


def test_in_a_notebook_the_slider_moves_and_nothing_offers_an_upload(results, tmp_path):
    figure = dh.plot.density(results["trajectory"])
    figure.write_html(tmp_path / "page.html")
    with browser.opened(tmp_path / "page.html") as page:
        browser.assert_drawn(page, figures=1, views=0)
        browser.assert_slider_moves(page)
        buttons = [each.get_attribute("data-title") for each in page.locator(".modebar-btn").all()]
        assert "Zoom" in buttons and not [title for title in buttons if "Share" in title]
        assert browser.crowded(page) == []
        two_in_one_place = {"annotations": [{"text": "one"}, {"text": "two"}]}
        page.evaluate(f"() => {{ Plotly.relayout(document.querySelector('.js-plotly-plot'), {two_in_one_place}) }}")
        assert any("overlaps" in fault for fault in browser.crowded(page))


def test_sorted_by_value_a_kernel_is_a_band(tmp_path):
    samples = dh.targets.uniform(0, 100).sample(60)
    patterns = dh.attention(planted.build(), samples, [planted.LOOKER])
    view, values = dh.plot.attention(patterns, "value"), np.sort(samples.samples.values[0])
    assert [int(token) for token in view.tokens] == values.tolist()
    assert view.pattern[0][abs(values - values[:, None]) < 25].sum() > 0.85 * view.pattern.sum()
    np.testing.assert_allclose(patterns.pattern.sum("key"), 1, atol=1e-5)
    (cells,) = view.data
    near = abs(cells.x - cells.y[:, None]) < 25
    assert np.nanmean(cells.z[near]) > 10 * np.nanmean(cells.z[~near]) and "head 1.6" in view.layout.title.text
    view.save(tmp_path / "view.html")
    assert "Plotly.newPlot" in (tmp_path / "view.html").read_text("utf-8")


def test_a_pooled_view_tells_unseen_from_zero_and_compares_on_one_scale():
    model, heads = planted.build(), [planted.DISPERSIVE, planted.INDUCTION]
    clean = dh.attention(model, [10, 90, 10, 50, 90, 30], heads)
    cut = dh.attention(model, [10, 90, 10, 50, 90, 30], heads, ablate=dh.Ablation(["0.0"], "zero"))
    view = dh.plot.attention({"clean": clean, "ablated": cut}, "number", head="1.1")
    left, right = view.data
    assert np.isnan(left.z[np.triu_indices(6)]).all() and left.z[2, 1] == 0
    assert left.z[2, 0] != right.z[2, 0] and left.zmax == right.zmax

    even = dh.plot.attention(clean.assign(program_pattern=clean.pattern / 2), "value", role="comma")
    assert [title.text for title in even.layout.annotations] == ["the head", "its program"]
    np.testing.assert_allclose(even.data[1].z, even.data[0].z / 2, atol=1e-4)
    assert [button.label for button in even.layout.updatemenus[0].buttons] == ["head 1.0", "head 1.1"]
    with pytest.raises(dh.InputError, match="same heads and samples"):
        dh.plot.attention({"one": clean, "other": clean.isel(shown=[0])}, "value")
    with pytest.raises(dh.InputError, match="one of 1.0, 1.1, not '1.6'"):
        dh.plot.attention(clean, "value", head=planted.LOOKER)


def test_a_head_has_one_figure_however_it_is_written(results):
    found, effects, activity, fit = (results[name] for name in ("heads", "sweep", "activity", "fit"))
    card = dh.plot.head_card(found, 1, 0, effects)
    assert dh.plot.head_card(found, "1.0", effects) == dh.plot.head_card(found, (1, 0), effects=effects) == card
    assert dh.plot.activity(activity, fit, "1.0") == dh.plot.activity(activity, fit, layer=1, head=0)


def test_figures_show_the_results_numbers(results):
    run, effects = results["trajectory"], results["sweep"]
    np.testing.assert_allclose(dh.plot.density(run, prompt=3).data[0].y, run.pdf.sel(prompt=3, n=8))
    heat = dh.plot.head_map(effects, measure="width").data[0]
    np.testing.assert_allclose(heat.z, effects.effect.sel(measure="width").T)
    assert heat.zmin == -heat.zmax
    assert dh.plot.head_map(effects, measure="hellinger").data[0].zmin == 0
    scatter = dh.plot.activity(results["activity"], results["fit"], 1, 0, against="width").data[-1]
    np.testing.assert_allclose(scatter.y, results["fit"].width.sel(n=8))
    divergent = dh.inpca(run.sel(prompt=0), distance="symmetric_kl")
    scene = dh.plot.inpca(divergent, 3).layout.scene
    marked = ["imaginary" in scene[f"{axis}axis"].title.text for axis in "xyz"]
    assert marked == divergent.imaginary.values[:3].tolist() and any(marked)


def test_the_users_units_are_shown(results):
    run = results["trajectory"].assign_attrs(value_range=np.array([10.0, 20.0]))
    assert dh.plot.density(run).data[0].x[[0, -1]].tolist() == pytest.approx([10.05, 19.95])
    in_bins, in_units = (dh.plot.schedule(fit).data[1].y for fit in (results["fit"], dh.fit_kernel(run)))
    np.testing.assert_allclose(in_units, in_bins / 10, rtol=1e-3)


@pytest.mark.parametrize(
    ("name", "needs"),
    [
        ("density", "a trajectory"),
        ("schedule", "fit_kernel"),
        ("kernel", "fit_kernel"),
        ("inpca", "inpca"),
        ("scores", "score"),
        ("calibration", "score"),
        ("accounts", "compare_accounts"),
        ("head_map", "a sweep"),
        ("circuit", "find_heads"),
        ("dose", "kernel_controls"),
        ("impulse", "kernel_controls"),
        ("attention", "dh.attention"),
    ],
)
def test_a_plot_says_which_result_it_needs(name, needs):
    for wrong in (dh.targets.gaussian().sample(3), [1, 2]):
        with pytest.raises(dh.InputError, match=f"expected.*{needs}"):
            getattr(dh.plot, name)(wrong)


@pytest.fixture
def exported(tmp_path):
    browser.chromium()

    def exported(figure, name, **options):
        dh.plot.export(figure, tmp_path / name, **options)
        return (tmp_path / name).read_bytes()

    return exported


def test_a_png_is_exported(results, exported):
    assert exported(dh.plot.schedule(results["fit"]), "figure.png").startswith(b"\x89PNG")


def test_a_head_map_is_all_vectors_at_a_columns_width(results, exported):
    figure = dh.plot.head_map(results["heads"])
    pdf = exported(figure, "map.PDF", width="column")
    assert pdf.startswith(b"%PDF") and b"/Subtype /Image" not in pdf and b"/MediaBox [0 0 240 " in pdf
    assert figure.data[0].type == "heatmap"


def test_three_dimensions_are_exported_as_vectors(results, exported):
    svg = exported(dh.plot.inpca(results["inpca"], 3), "paths.svg", width="column").decode()
    assert svg.startswith("<svg") and "<image" not in svg and "component 3" in svg
    assert min(map(float, re.findall(r"font-size: ([\d.]+)px", svg))) >= 10
