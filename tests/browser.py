"""Headless Chromium or Firefox, with no network."""

import contextlib
import os
import shutil

import pytest

_INKED = """canvas => canvas.width > 1 && canvas.width === canvas.height &&
    canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data
        .some((v, i) => i % 4 < 3 && v && v < 250)"""


# Text in a figure that overlaps other text or leaves the figure, and anything that makes the page scroll sideways.
_CROWDED = """() => {
  const faults = [], slack = 2;
  for (const plot of document.querySelectorAll(".js-plotly-plot")) {
    if (!plot.checkVisibility()) continue;
    const frame = plot.getBoundingClientRect(), name = plot.closest("figure")?.dataset.name;
    const texts = [...plot.querySelectorAll("text")].filter(text => text.textContent && !text.closest(".hoverlayer"))
      .map(text => [text.textContent, text.getBoundingClientRect()]).filter(([, box]) => box.width);
    texts.forEach(([words, a], index) => {
      if (Math.max(frame.left - a.left, a.right - frame.right, frame.top - a.top, a.bottom - frame.bottom) > slack)
        faults.push(`${name}: "${words}" is cut off`);
      for (const [other, b] of texts.slice(0, index)) {
        const across = Math.min(a.right, b.right) - Math.max(a.left, b.left);
        const down = Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top);
        if (across > slack && down > 2 * slack) faults.push(`${name}: "${words}" overlaps "${other}"`);
      }
    });
    if ([...plot.querySelectorAll(".legend .scrollbar")].some(bar => +bar.getAttribute("height")))
      faults.push(`${name}: the legend scrolls`);
  }
  const page = document.documentElement;
  return page.scrollWidth > page.clientWidth ? [...faults, "the page scrolls sideways"] : faults;
}"""
_SETTLED = """() => [...document.querySelectorAll("figure")].every(
    figure => !figure.checkVisibility() || +figure.dataset.drawn === figure.clientWidth)"""
_CHROMIUM_FLAGS = ["--disable-quic", "--no-first-run", "--disable-background-networking", "--disable-component-update"]


def _installed(name, *commands):
    path = next(filter(None, map(shutil.which, commands)), None)
    if path is None:
        if "CI" in os.environ:
            pytest.fail(f"CI must install {name}")
        pytest.skip(f"{name} is not installed")
    return path


def chromium():
    return _installed("Chromium", "chromium", "chromium-browser", "google-chrome")


@contextlib.contextmanager
def launched(name="chromium"):
    from playwright.sync_api import sync_playwright

    path = chromium() if name == "chromium" else _installed("Firefox", "firefox-esr", "firefox")
    with sync_playwright() as playwright:
        if name == "chromium":
            yield playwright.chromium.launch(executable_path=path, args=_CHROMIUM_FLAGS)
        else:  # that channel drives an ordinary Firefox, through WebDriver BiDi
            yield playwright.firefox.launch(executable_path=path, channel="moz-firefox")


@contextlib.contextmanager
def opened(path, browser=None, width=1280):
    """The page of a file. On leaving, asserts that it raised no error and asked for nothing outside itself."""
    problems = []
    with contextlib.nullcontext(browser) if browser else launched() as running:
        context = running.new_context(offline=True, viewport={"width": width, "height": 800})
        page = context.new_page()
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on(
            "request", lambda asked: asked.url.startswith(("file:", "data:", "blob:")) or problems.append(asked.url)
        )
        page.goto(path.as_uri(), timeout=120_000)
        try:
            yield page
            assert not page.evaluate("window.injected")
        finally:
            context.close()
    assert not problems


def settle(page):
    """Wait until every figure of a report that can be seen is drawn at its width."""
    page.wait_for_function(_SETTLED, timeout=120_000, polling=100)


def crowded(page):
    settle(page)
    return page.evaluate(_CROWDED)


def assert_drawn(page, figures, views):
    page.wait_for_function("[...document.querySelectorAll('.plotly-graph-div')].every(plot => plot._fullLayout)")
    plots = page.locator(".plotly-graph-div").all()
    assert len(plots) == figures
    assert all(
        plot.locator(".scatterlayer .trace, .barlayer .trace, .heatmaplayer image, canvas").count() for plot in plots
    )
    assert_views_drawn(page, views)


def assert_views_drawn(page, views):
    frames = page.locator("iframe").element_handles()
    assert len(frames) == views
    for frame in frames:
        frame.scroll_into_view_if_needed()
        condition = f"[...document.querySelectorAll('canvas')].some({_INKED})"
        frame.content_frame().wait_for_function(condition, timeout=120_000, polling=200)


def assert_slider_moves(page):
    """Plotly's own slider, which a notebook shows."""
    plot = page.locator(".plotly-graph-div", has=page.locator(".slider-container")).first
    heights = "plot => plot._fullData[0].y.join()"
    before = plot.evaluate(heights)
    plot.scroll_into_view_if_needed()
    plot.locator(".slider-rail-touch-rect").dispatch_event("mousedown", _at_the_rails_start(plot))
    page.wait_for_function(f"([plot, before]) => ({heights})(plot) !== before", arg=[plot.element_handle(), before])


def _at_the_rails_start(plot):
    box = plot.locator(".slider-rail-touch-rect").bounding_box()
    return {"clientX": box["x"] + 60, "clientY": box["y"] + 5}
