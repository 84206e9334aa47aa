// Draws each figure when it is first laid out, and again when its width changes.
const CONFIG = {displayModeBar: false, showSendToCloud: false};

function setUp(figure) {
  const plot = figure.querySelector(".plot"), slider = figure.querySelector("input");
  let drawing, drawnWidth = 0;

  function moveToStep() {
    const step = drawing.steps[slider.value];
    figure.querySelector("output").value = step.label;
    slider.setAttribute("aria-valuetext", step.label);
    return Plotly.update(plot, ...structuredClone(step.args));
  }

  async function draw() {
    const width = figure.clientWidth;
    if (!width || width === drawnWidth) return;
    drawnWidth = width;
    drawing ??= JSON.parse(figure.querySelector("script").textContent);
    const chosen = drawing.layouts.findLast(each => each.layout.width <= width) ?? drawing.layouts[0];
    const data = drawing.data.map((trace, index) => ({...trace, ...chosen.traces[index]}));
    const layout = {...chosen.layout, width, dragmode: false};
    await Plotly.newPlot(plot, structuredClone(data), structuredClone(layout), CONFIG);
    if (slider) await moveToStep();
    if (layout.meta?.grid && document.querySelector("[id^='head-']")) {
      plot.classList.add("opens-cards");
      plot.on("plotly_click", ({points: [cell]}) => goTo(`head-${cell.x}.${cell.y}`));
    }
    figure.dataset.drawn = width;
  }

  slider?.addEventListener("input", moveToStep);
  // In the next frame, because drawing changes the figure's size.
  new ResizeObserver(() => requestAnimationFrame(draw)).observe(figure);
  return draw();
}

function choose(choice) {
  const menu = choice.parentElement;
  for (const other of menu.querySelectorAll(".choice")) other.hidden = other !== choice;
  menu.querySelector("select").value = choice.id;
}

function goTo(address) {
  location.hash = address;
  follow();
}

function follow() {
  const target = document.getElementById(decodeURIComponent(location.hash.slice(1)));
  if (!target?.matches(".choice")) return target?.scrollIntoView();
  choose(target);
  target.parentElement.scrollIntoView();
  target.parentElement.querySelector("select").focus({preventScroll: true});
}

for (const select of document.querySelectorAll(".menu select")) {
  select.addEventListener("change", () => choose(document.getElementById(select.value)));
}
for (const link of document.querySelectorAll("a.head")) {
  link.addEventListener("click", event => {
    event.preventDefault();
    goTo(link.hash.slice(1));
  });
}
// A token view is a large page of its own, so it loads only when it is unfolded.
for (const view of document.querySelectorAll("details > template")) {
  view.parentElement.addEventListener("toggle", () => view.replaceWith(view.content), {once: true});
}
addEventListener("hashchange", follow);
Promise.all([...document.querySelectorAll("figure")].map(setUp)).then(follow);
