"""The manual's examples are written for a real model, at sizes that can detect something. Here they are shrunk."""

import functools
import inspect
import re
import runpy
from pathlib import Path

import numpy as np
import planted
import plotly.graph_objects as go
import pytest

import dispersive_heads as dh

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]

# GPT-2's heads and hook points, and those of the planted model that stand in for them.
STAND_INS = {'"10.2"': '"1.0"', '"7.11"': '"1.6"', '"7.10"': '"1.2"', '"8.1"': '"1.1"', '"4.10"': '"0.0"'}
STAND_INS |= {"blocks.10.": "blocks.1."}
# A target's prompts are divided by this.
FEWER_PROMPTS = 8
# The largest value that each of these options may have.
SMALL = {
    "dose_slopes": {"prompts": 4},
    "extract": {"orders": 2},
    "find_heads": {"prompts": 4, "seeds": 2},
    "head_kernels": {"prompts": 8},
    "kernel_controls": {"prompts": 2},
    "trace_circuit": {"prompts": 4, "leaders": 4, "steps": 1},
    "trace_narrowing": {"few": 2, "repeats": 3, "count": 2, "prompts": 2, "orders": 1},
    "trace_order": {"length": 4, "count": 2, "prompts": 2},
}


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def for_planted_model(example):
    for real, stand_in in STAND_INS.items():
        example = example.replace(real, stand_in)

    def fewer(match):
        prompts = int(match[2])
        return f"{match[1]}{prompts // FEWER_PROMPTS if prompts >= 2 * FEWER_PROMPTS else prompts}"

    return re.sub(r"(\.sample\(\w+, prompts=)(\d+)", fewer, example)


def shrunk(function, limits):
    @functools.wraps(function)
    def call(*args, **options):
        bound = inspect.signature(function).bind(*args, **options)
        bound.apply_defaults()
        bound.arguments.update({name: min(bound.arguments[name], most) for name, most in limits.items()})
        return function(*bound.args, **bound.kwargs)

    return call


@pytest.fixture(scope="module")
def stand_ins():
    """A small model that does the task, in place of the download, and verbs with small options."""
    model = planted.build("digits+text")
    verbs = {name: shrunk(getattr(dh, name), limits) for name, limits in SMALL.items()}
    # Several pages start from the same search, which is the slowest call of all.
    verbs["find_heads"] = functools.cache(functools.partial(verbs["find_heads"], lengths=[8]))
    return verbs | {"load_model": lambda *_, **__: model}


@pytest.fixture
def small(stand_ins, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(go.Figure, "show", lambda _: None)
    for name, verb in stand_ins.items():
        monkeypatch.setattr(dh, name, verb)
    (tmp_path / "mine.csv").write_text(
        "id,height\n" + "".join(f"{i},{x:.2f}\n" for i, x in enumerate(np.linspace(1.5, 2, 60)))
    )


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples_run(page, small):
    if any("plot.export" in example for example in examples(page)):
        pytest.importorskip("browser").chromium()
    names = {}
    for example in examples(page):
        exec(compile(for_planted_model(example), page.name, "exec"), names)
    assert names["dh"] is dh


def test_the_reference_names_everything_public():
    reference = (ROOT / "docs/reference.md").read_text("utf-8")
    assert [name for name in [*dh.__all__, *dh.plot.__all__] if not re.search(rf"`(\w+\.)?{name}\b", reference)] == []


def test_the_generated_page_matches_the_docstrings():
    generator = runpy.run_path(str(ROOT / "docs/tools/api.py"))
    assert (ROOT / "docs/api.md").read_text("utf-8") == generator["page"](), "run: python docs/tools/api.py"
    members = {name: each for section in generator["public_names"]().values() for name, each in section.items()}
    assert [name for name, each in members.items() if not each.__doc__] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []
