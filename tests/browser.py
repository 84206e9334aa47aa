"""Headless Chromium or Firefox, with no network."""

import contextlib
import os
import shutil
import time

import firefox
import pytest

PATIENCE = 120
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


class _Chromium:
    def __init__(self, running):
        self._running = running

    @contextlib.contextmanager
    def visiting(self, address, errors, requests):
        with self._running.new_context(offline=True, viewport={"width": 1280, "height": 800}) as context:
            page = context.new_page()
            page.on("console", lambda message: message.type == "error" and errors.append(message.text))
            page.on("pageerror", lambda error: errors.append(str(error)))
            page.on("request", lambda asked: requests.append(asked.url))
            page.goto(address, timeout=1000 * PATIENCE)
            yield page


@contextlib.contextmanager
def launched(name="chromium"):
    from playwright.sync_api import sync_playwright

    if name == "firefox":
        with firefox.launched(_installed("Firefox", "firefox-esr", "firefox")) as session:
            yield session
    else:
        with sync_playwright() as playwright:
            yield _Chromium(playwright.chromium.launch(executable_path=chromium(), args=_CHROMIUM_FLAGS))


@contextlib.contextmanager
def opened(path, browser=None):
    """The page of a file. On leaving, asserts that it raised no error and asked for nothing outside itself."""
    errors, requests = [], []
    with (
        contextlib.nullcontext(browser) if browser else launched() as running,
        running.visiting(path.as_uri(), errors, requests) as page,
    ):
        yield page
        assert not page.evaluate("() => window.injected")
    assert errors == []
    assert [address for address in requests if not address.startswith(("file:", "data:", "blob:", "about:"))] == []


def wait_for(page, function):
    deadline = time.monotonic() + PATIENCE
    while not page.evaluate(function):
        assert time.monotonic() < deadline, function
        time.sleep(0.1)


def settle(page):
    """Wait until every figure of a report that can be seen is drawn at its width."""
    wait_for(page, _SETTLED)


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
    wait_for(page, f"() => document.querySelectorAll('iframe').length === {views}")
    for index in range(views):
        page.evaluate(f"() => document.querySelectorAll('iframe')[{index}].scrollIntoView()")
        while len(page.frames) <= index + 1:  # the driver hears of a new frame a little after the page does
            page.evaluate("() => new Promise(requestAnimationFrame)")
        wait_for(page.frames[index + 1], f"() => [...document.querySelectorAll('canvas')].some({_INKED})")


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
