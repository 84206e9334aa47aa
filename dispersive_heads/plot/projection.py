"""A three-dimensional scatter figure, drawn flat. Plotly's own is WebGL, which a PDF can only hold as a bitmap."""

import itertools

import numpy as np
import plotly.graph_objects as go

from dispersive_heads.plot.style import GREY

USUAL_EYE = 1.25
AXIS_LABEL_GAP = 0.07


def is_three_dimensional(fig: go.Figure) -> bool:
    return bool(fig.data) and all(trace.type == "scatter3d" for trace in fig.data)


def flattened(fig: go.Figure) -> go.Figure:
    """The points in a cube, as the figure's camera sees it from far off. Each axis is labelled with its range."""
    points = [np.column_stack([trace[axis] for axis in "xyz"]).astype(float) for trace in fig.data]
    low, high = np.nanmin(np.concatenate(points), 0), np.nanmax(np.concatenate(points), 0)
    eye = np.array([fig.layout.scene.camera.eye[axis] or USUAL_EYE for axis in "xyz"])
    right = np.cross([0, 0, 1], eye)
    screen = np.array([each / np.linalg.norm(each) for each in (right, np.cross(eye, right))]).T

    def on_screen(in_cube: np.ndarray) -> dict[str, np.ndarray]:
        return dict(zip("xy", (in_cube @ screen).T, strict=True))

    flat = go.Figure(layout=fig.layout)
    flat.layout.scene = None
    corners = np.array([*itertools.product((-0.5, 0.5), repeat=3)])
    for edge in map(np.array, itertools.combinations(corners, 2)):
        if np.count_nonzero(edge[0] - edge[1]) == 1:
            flat.add_scatter(**on_screen(edge), mode="lines", line={"color": "#ccc", "width": 1}, showlegend=False)
    for trace, at in zip(fig.data, points, strict=True):
        kept = {name: value for name, value in trace.to_plotly_json().items() if name not in ("type", "z", "scene")}
        in_cube = (at - (low + high) / 2) / np.where(high > low, high - low, 1)
        flat.add_trace(go.Scatter(kept | on_screen(in_cube), skip_invalid=True))

    # The middles of the two nearest edges of the floor, and of an upright edge on the outline.
    near_x, near_y, _ = np.sign(eye) / 2
    middles = np.array([[0, near_y, -0.5], [near_x, 0, -0.5], [near_x, -near_y, 0]])
    for index, (axis, middle) in enumerate(zip("xyz", middles, strict=True)):
        title, along, at = fig.layout.scene[f"{axis}axis"].title, screen[index], middle @ screen
        ends = [f"{low[index]:.2g}", f"{high[index]:.2g}"][:: -1 if along[0] < -1e-9 else 1]
        across = np.array([-along[1], along[0]]) / np.linalg.norm(along)
        x, y = at + AXIS_LABEL_GAP * across * np.sign(across @ at)
        slant = -90 if axis == "z" else -np.degrees(np.arctan(along[1] / along[0]))
        label = {"text": f"{title.text or axis}<br>{ends[0]} to {ends[1]}", "font_color": title.font.color or GREY}
        flat.add_annotation(x=x, y=y, **label, textangle=slant, showarrow=False)
    return flat.update_xaxes(visible=False).update_yaxes(visible=False, scaleanchor="x")
