"""FP32 fallback and per-layer statistics for any nn.Module."""

from launcher.precision.fallback import fp32, keep_in_fp32
from launcher.precision.statistics import LayerStatistics, Statistics, TensorStatistics

__all__ = ["LayerStatistics", "Statistics", "TensorStatistics", "fp32", "keep_in_fp32"]
