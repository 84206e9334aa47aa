from pathlib import Path

import browser
import pytest

NOTEBOOKS = sorted(Path(__file__).parents[1].glob("notebooks/*.ipynb"))


@pytest.mark.real
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_and_its_export_draws_offline(path, tmp_path, monkeypatch):
    import nbclient
    import nbconvert
    import nbformat

    notebook = nbformat.read(path, 4)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs for cell in code)
    monkeypatch.setenv("NOTEBOOK_SMALL", "1")
    nbclient.execute(notebook, cwd=tmp_path, timeout=600)
    assert len(nbformat.writes(notebook)) < 15e6

    # The other templates fetch MathJax and RequireJS, which the notebooks do not use.
    exporter = nbconvert.HTMLExporter(template_name="basic")
    (tmp_path / "page.html").write_text(
        "<!doctype html><meta charset='utf-8'>" + exporter.from_notebook_node(notebook)[0], "utf-8"
    )
    drawing = [cell.source for cell in code if cell.source.splitlines()[-1].startswith("dh.plot.")]
    views = sum('by="token"' in source for source in drawing)
    with browser.opened(tmp_path / "page.html") as page:
        browser.assert_drawn(page, len(drawing) - views, views)
        if any("dh.plot.density" in source and "n=" not in source.splitlines()[-1] for source in drawing):
            browser.assert_slider_moves(page)
