"""Figures against the step, for all runs at once: loss beside the loss scale, then the rest."""

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import plotly.graph_objects as go

from launcher.report.history import BUCKETS, History, thin
from launcher.report.run import Run
from launcher.report.style import ACTION, ALARM, TEMPLATE, as_text, title

STEPS_AROUND_ACTION = 50
"""Kept whole on each side of a guard action, however long the run."""
MOST_WHOLE_ACTIONS = 50
MOST_LABELLED_ACTIONS = 6
SYMBOLS = {"promote": "triangle-up", "rollback": "triangle-left", "stop": "square", "warn": "diamond-open"}
MAIN_PX, MINOR_PX, GAP_PX = 270, 130, 62


@dataclass(frozen=True)
class Panel:
    field: str
    title: str
    axis: dict[str, Any]


LOSS = Panel("loss", "Loss", {})
SCALE = Panel("loss_scale", "Loss scale", {"type": "log"})
MINOR = (
    Panel("grad_norm", "Gradient norm", {"type": "log", "exponentformat": "e"}),
    Panel("lr", "Learning rate", {"tickformat": ".2~e", "rangemode": "tozero"}),
    Panel("tokens_per_s", "Tokens a second", {"rangemode": "tozero"}),
    Panel("data_wait_s", "Waiting for data", {"tickformat": "~s", "ticksuffix": "s", "rangemode": "tozero"}),
    Panel("peak_memory_bytes", "Peak memory a rank", {"tickformat": "~s", "ticksuffix": "B", "rangemode": "tozero"}),
)


def curves_figure(runs: Sequence[Run]) -> go.Figure:
    scales = np.concatenate([history["loss_scale"] for run in runs for history in (run.history, run.superseded)])
    main = [LOSS, SCALE] if np.any(scales > 1) else [LOSS]
    minor = [panel for panel in MINOR if any(np.isfinite(run.history[panel.field]).any() for run in runs)]
    height = MAIN_PX + GAP_PX + MINOR_PX
    layout: dict[str, Any] = {"annotations": [], "shapes": []}
    traces = []
    places = [*_row(main, (1 - MAIN_PX / height, 1)), *_row(minor, (0, MINOR_PX / height))]
    for number, (panel, across, up) in enumerate(places, 1):
        suffix = str(number) if number > 1 else ""
        axes = {"xaxis": f"x{suffix}", "yaxis": f"y{suffix}"}
        shared = {"matches": "x"} if suffix else {}
        layout[f"xaxis{suffix}"] = {"domain": across, "anchor": axes["yaxis"], "hoverformat": ",d", **shared}
        layout[f"yaxis{suffix}"] = {"domain": up, "anchor": axes["xaxis"], **panel.axis}
        layout["annotations"].append(title(panel.title, across[0], up[1]))
        for run in runs:
            traces += [trace | axes for trace in _curves(run, panel, skips=panel is main[-1])]
        if panel is SCALE:
            layout[f"yaxis{suffix}"] |= _powers_of_two(scales[scales > 0])
    # The guard's marks ride along the top of the loss, on an axis of their own.
    layout[f"yaxis{len(places) + 1}"] = {"overlaying": "y", "range": [0, 1], "visible": False, "fixedrange": True}
    labelled = sum(len(run.actions) for run in runs) <= MOST_LABELLED_ACTIONS
    traces += [trace | {"yaxis": f"y{len(places) + 1}"} for run in runs for trace in _actions(run, labelled)]
    _name_once(traces)
    legend = {"orientation": "h", "x": 0, "y": 1.07, "yanchor": "bottom"}
    margin = {"l": 48, "r": 8, "t": 64, "b": 28}
    return go.Figure(traces, layout | {"template": TEMPLATE, "height": height + 92, "legend": legend, "margin": margin})


def _row(panels: list[Panel], up: tuple[float, float]) -> list[tuple[Panel, tuple[float, float], tuple[float, float]]]:
    gap = 0.05
    width = (1 + gap) / max(len(panels), 1)
    return [(panel, (n * width, min((n + 1) * width - gap, 1)), up) for n, panel in enumerate(panels)]


def _powers_of_two(scales: np.ndarray) -> dict[str, Any]:
    low, high = int(np.log2(scales.min())), int(np.ceil(np.log2(scales.max())))
    powers = range(high, low - 1, -1 - (high - low) // 9)
    return {"tickvals": [2.0**power for power in powers], "ticktext": [f"2<sup>{power}</sup>" for power in powers]}


def _curves(run: Run, panel: Panel, skips: bool) -> Iterator[dict[str, Any]]:
    name = as_text(run.name)
    shape = "hv" if panel is SCALE else "linear"
    hover = "step %{x}: %{y:.5~g}"
    whole = [action["step"] for action in run.actions[-MOST_WHOLE_ACTIONS:]]
    if stretches := run.superseded.stretches():
        buckets = max(BUCKETS // len(stretches), 2)
        parts = [
            np.pad(_points(part, panel, whole, buckets), ((0, 0), (0, 1)), constant_values=np.nan) for part in stretches
        ]
        x, y = np.concatenate(parts, axis=1)
        line = {"color": run.colour, "width": 1.2, "dash": "dot", "shape": shape}
        yield {
            "x": x,
            "y": y,
            "name": f"{name}, superseded",
            "mode": "lines",
            "line": line,
            "opacity": 0.6,
            "hovertemplate": hover,
        }
    x, y = _points(run.history, panel, whole, BUCKETS)
    line = {"color": run.colour, "width": 1.6 if panel in (LOSS, SCALE) else 1.1, "shape": shape}
    yield {
        "x": x,
        "y": y,
        "name": name,
        "mode": "lines" if len(x) > 1 else "markers",
        "line": line,
        "hovertemplate": hover,
    }
    if panel is LOSS and (validated := np.isfinite(run.history["val_loss"])).any():
        x, y = run.history["step"][validated], run.history["val_loss"][validated]
        kept = thin(y)
        marker = {"color": "white", "size": 7 if len(x) < 50 else 4, "line": {"color": run.colour, "width": 1.5}}
        yield {
            "x": x[kept],
            "y": y[kept],
            "name": f"{name}, validation",
            "mode": "markers",
            "marker": marker,
            "hovertemplate": hover,
        }
    if skips:
        yield from _skips(run, panel)


def _points(history: History, panel: Panel, whole: list[int], buckets: int) -> np.ndarray:
    """Steps and values. Only the loss keeps its gaps: every skipped step would leave one in the gradient norm."""
    points = np.stack([history["step"], history[panel.field]])
    if panel is not LOSS:
        points = points[:, np.isfinite(points[1])]
    kept = np.zeros(points.shape[1], bool)
    kept[thin(points[1], buckets)] = True
    for step in whole:
        kept[slice(*np.searchsorted(points[0], [step - STEPS_AROUND_ACTION, step + STEPS_AROUND_ACTION + 1]))] = True
    return points[:, kept]


def _skips(run: Run, panel: Panel) -> Iterator[dict[str, Any]]:
    """Every one of them, superseded or not. One with no finite loss sits at the height of the highest."""
    both = History(np.concatenate([run.superseded.table, run.history.table]))
    if (skipped := both["skipped"] == 1).any():
        heights = both[panel.field]
        y = np.nan_to_num(heights[skipped], nan=np.nanmax(heights, initial=0))
        marker = {"symbol": "x-thin", "size": 7 if len(y) < 100 else 4, "line": {"color": ALARM, "width": 1.5}}
        name = f"{as_text(run.name)}, skipped"
        yield {
            "x": both["step"][skipped],
            "y": y,
            "name": name,
            "mode": "markers",
            "marker": marker,
            "hovertemplate": "step %{x}",
        }


def _actions(run: Run, labelled: bool) -> Iterator[dict[str, Any]]:
    if not (actions := run.actions):
        return
    messages = [
        textwrap.wrap(f"Step {action['step']:,}, {action['action']}: {action['message']}") for action in actions
    ]
    yield {
        "x": [action["step"] for action in actions],
        "y": [0.96 - (0.07 * (number % 3) if labelled else 0) for number in range(len(actions))],
        "name": f"{as_text(run.name)}, guard",
        "mode": "markers+text" if labelled else "markers",
        "text": [as_text(action["action"]) for action in actions],
        "textposition": "middle right",
        "textfont": {"color": ACTION},
        "cliponaxis": False,
        "hovertext": ["<br>".join(map(as_text, lines)) for lines in messages],
        "hoverinfo": "text+name",
        "marker": {
            "symbol": [SYMBOLS.get(action["action"], "circle") for action in actions],
            "size": 10,
            "color": ACTION,
        },
        "error_y": {
            "type": "constant",
            "symmetric": False,
            "value": 0,
            "valueminus": 1,
            "width": 0,
            "thickness": 0.6,
            "color": ACTION,
            "visible": labelled,
        },
    }


def _name_once(traces: list[dict[str, Any]]) -> None:
    """A name has one entry in the legend, which hides its traces in every panel."""
    seen = set()
    for trace in traces:
        trace.update(type="scatter", legendgroup=trace["name"], showlegend=trace["name"] not in seen)
        seen.add(trace["name"])
