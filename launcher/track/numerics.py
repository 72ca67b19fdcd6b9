"""A row of numerics.jsonl as W&B series: few enough to chart, whatever the model's depth."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

SIDES = ("activations", "gradients")
MOST_LAYERS = 100
"""In a larger model, layers whose names differ only in their numbers share a series."""

WORST: dict[str, Callable[[Iterable[float]], float]] = {
    "headroom_bits": min,
    "zero_share": max,
    "subnormal_share": max,
    "non_finite": max,
    "min": min,
    "max": max,
    "mean": partial(max, key=abs),
    "std": max,
}
"""How one figure stands for several layers."""
SUMMARISED = ("headroom_bits", "zero_share", "subnormal_share", "non_finite")


def numerics_figures(row: dict[str, Any]) -> dict[str, Any]:
    """`SIDE_FIGURE/LAYER`; the worst over all layers as `numerics/SIDE_FIGURE`; its layer as `worst_layer/...`."""
    figures: dict[str, Any] = {"step": row["step"]}
    shared = len(row["layers"]) > MOST_LAYERS
    for side in SIDES:
        for figure, worst in WORST.items():
            values = {name: stats[figure] for name, stats in measured(row, side).items() if stats[figure] is not None}
            series = defaultdict(list)
            for name, value in values.items():
                series[without_numbers(name) if shared else name].append(value)
            figures |= {f"{side}_{figure}/{name}": worst(group) for name, group in series.items()}
            if values and figure in SUMMARISED:
                figures[f"numerics/{side}_{figure}"] = found = worst(values.values())
                figures[f"worst_layer/{side}_{figure}"] = next(name for name in values if values[name] == found)
    return figures


def exponent_histogram(row: dict[str, Any], side: str) -> tuple[np.ndarray, np.ndarray] | None:
    """Counts and bin edges of floor(log2|x|) over all layers. None if no value is finite and non-zero."""
    counts: Counter[int] = Counter()
    for stats in measured(row, side).values():
        counts.update({stats["lowest_exponent"] + index: n for index, n in enumerate(stats["exponent_counts"]) if n})
    if not counts:
        return None
    edges = np.arange(min(counts), max(counts) + 2)
    return np.array([counts[exponent] for exponent in edges[:-1]]), edges


def measured(row: dict[str, Any], side: str) -> dict[str, dict[str, Any]]:
    """The statistics of each layer that has any on that side, in model order."""
    return {name: layer[side] for name, layer in row["layers"].items() if layer[side]}


def without_numbers(name: str) -> str:
    """`model.layers.17.mlp` becomes `model.layers.N.mlp`."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "N", name)
