"""Attention token by token in circuitsvis, made safe to put in any page and small enough to keep."""

import base64
import gzip
import html
import json
import os
from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Float

from dispersive_heads.errors import InputError
from dispersive_heads.io.storage import write_bytes

MAX_VIEW_BYTES = 5_000_000
# One byte per entry, compressed: circuitsvis's own JSON takes 5 MB for a single head on 200 samples.
_UNPACK = """const heads = await (async () => {
  const packed = Uint8Array.from(atob("%s"), letter => letter.charCodeAt(0)), size = %d;
  const stream = new Blob([packed]).stream().pipeThrough(new DecompressionStream("gzip"));
  const bytes = new Uint8Array(await new Response(stream).arrayBuffer());
  const row = at => Array.from(bytes.subarray(at * size, (at + 1) * size), level => level / 255);
  return Array.from({length: bytes.length / size / size}, (_, head) =>
    Array.from({length: size}, (_, query) => row(head * size + query)));
})();
"""
_SHOW_CHOSEN = """const menu = document.querySelector("#head");
const show = () => {
  document.querySelector("#holder").innerHTML = "<div id='view'></div>";
  CircuitsVis.render("view", CircuitsVis.AttentionPatterns, {tokens: %s, attention: [heads[menu.selectedIndex]]});
  document.querySelector("#top").textContent = menu.value;
};
menu.addEventListener("change", show);
show();
"""
_KEY = """<p><label>Head (layer.head) <select id="head">%s</select></label></p>
<p>Each row is a query token and each column a key token, in prompt order from the top left. Nothing above the diagonal
can be seen. Attention%s runs from 0 <span id="scale"></span> to <span id="top"></span> or more.
Click a token to colour the tokens that it looks at.</p><div id="holder"></div>"""
BRIGHTEST_QUANTILE = 0.98
"""Where the colour scale ends, so that a few bright cells do not leave the rest blank."""

# circuitsvis draws its picture small, beside a selector that is idle with one head. It also colours through WebGL,
# which is slow where it is emulated and runs out of contexts on a page with many views. Without it, it uses arithmetic.
_PREAMBLE = """<style>
  body { font: 13px sans-serif; background: white; }
  h4 + canvas { width: min(440px, 90vw) !important; }
  div:has(> div > figure), h4:has(+ canvas) { display: none; }
  #scale { display: inline-block; width: 60px; height: 1em; background: linear-gradient(to right, white, red, #700); }
</style><script>
  for (const canvas of [HTMLCanvasElement, OffscreenCanvas]) {
    const context = canvas.prototype.getContext;
    canvas.prototype.getContext = function (kind, ...rest) {
      return kind.includes("webgl") ? null : context.call(this, kind, ...rest);
    };
  }
</script>"""


@dataclass(frozen=True)
class AttentionView:
    """Shows itself in a notebook. `html` goes into any page, offline, beside any number of others."""

    html: str = field(repr=False)
    tokens: list[str] = field(repr=False)
    pattern: Float[np.ndarray, "shown query key"] = field(repr=False)

    def _repr_html_(self) -> str:
        return self.html

    def save(self, path: str | os.PathLike) -> None:
        """Write the view as a page of its own. Raises `InputError` unless `path` ends in `.html` or `.htm`."""
        save_page(self.html, path)


def save_page(body: str, path: str | os.PathLike) -> None:
    if not os.fspath(path).lower().endswith((".html", ".htm")):
        raise InputError(f"an attention view is a web page, so {path} must end in .html")
    write_bytes(path, f'<!doctype html><meta charset="utf-8"><title>Attention</title>{body}'.encode())


def brightest(attention: np.ndarray) -> float:
    positive = attention[attention > 0]
    return float(np.quantile(positive, BRIGHTEST_QUANTILE)) if len(positive) else 1.0


def token_view(
    pattern: Float[np.ndarray, "shown query key"], tokens: list[str], heads: list[str], weighted: bool
) -> AttentionView:
    from circuitsvis.attention import attention_patterns

    tops = np.array([*map(brightest, pattern)])
    levels = np.rint(63 * (pattern / tops[:, None, None]).clip(0, 1)).astype(np.uint8) * 4
    packed = base64.b64encode(gzip.compress(levels.tobytes(), 6, mtime=0)).decode()
    # `local_src` is the only form that neither needs nor probes the network. Only its library is kept.
    library = attention_patterns([], []).local_src.partition('type="module">')[2].rpartition("CircuitsVis.render(")[0]
    safe_tokens = json.dumps([html.escape(token) for token in tokens])  # it reads tokens as HTML
    script = f"{library};{{{_UNPACK % (packed, len(tokens))}{_SHOW_CHOSEN % safe_tokens}}}"
    options = "".join(f'<option value="{top:.2g}">{name}</option>' for name, top in zip(heads, tops, strict=True))
    key = _KEY % (options, ", weighted by value norm," * weighted)
    page = f'<!doctype html><meta charset="utf-8">{_PREAMBLE}{key}<script type="module">{script}</script>'

    quoted = page.replace("&", "&amp;").replace("'", "&#39;")
    style = f"width: 100%; height: {660 + min(240, 22 * (len(''.join(tokens)) // 80))}px; border: 0"
    frame = f"<iframe title='Attention' sandbox='allow-scripts' style='{style}' srcdoc='{quoted}'></iframe>"
    if len(frame) > MAX_VIEW_BYTES:
        raise InputError(
            f"this view would take {len(frame) / 1e6:.0f} MB, over the limit of 5; show fewer heads, or by='number'"
        )
    return AttentionView(frame, tokens, pattern)
