from dataclasses import replace

import pytest

from launcher.track.metrics import StepMetrics


@pytest.fixture
def row():
    """Makes the figures of one step, a second after the one before."""

    def make(step, **changes):
        plain = StepMetrics(step, 1, 1000.0 + step, 5.0 / step, 1e-3, 0.5, 1.0, False, step * 64, 64.0, None, 1 << 20)
        return replace(plain, **changes)

    return make
