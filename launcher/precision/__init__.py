"""FP32 fallback for any nn.Module."""

from launcher.precision.fallback import fp32, keep_in_fp32

__all__ = ["fp32", "keep_in_fp32"]
