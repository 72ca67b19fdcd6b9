"""Rows of numerics.jsonl, worked out from plain lists of fp16 values."""

import math
import statistics
from collections import Counter


def stats(values):
    finite = [value for value in values if math.isfinite(value)]
    sizes = [abs(value) for value in finite if value]
    exponents = Counter(math.floor(math.log2(size)) for size in sizes)
    lowest = min(exponents, default=0)
    return {
        "format": "fp16",
        "count": len(values),
        "min": min(finite, default=None),
        "max": max(finite, default=None),
        "mean": statistics.fmean(finite) if finite else None,
        "std": statistics.pstdev(finite) if finite else None,
        "non_finite": len(values) - len(finite),
        "zero_share": finite.count(0) / len(values),
        "subnormal_share": sum(size < 2**-14 for size in sizes) / len(values),
        "headroom_bits": math.log2(65504 / max(sizes)) if sizes else None,
        "lowest_exponent": lowest,
        "exponent_counts": [exponents[exponent] for exponent in range(lowest, max(exponents, default=-1) + 1)],
    }


def numerics_row(step, layers, attempt=1):
    """`layers` gives each name its activations' and its gradients' statistics."""
    sides = {name: {"activations": pair[0], "gradients": pair[1]} for name, pair in layers.items()}
    return {"step": step, "attempt": attempt, "loss_scale": 1024.0, "layers": sides}
