from launcher.track.numerics import numerics_figures
from tests.track.numerics_rows import numerics_row, stats


def deep_model(blocks):
    plain = stats([1.0, -0.5])
    return {f"h.{block}.fc{part}": (plain, plain) for block in range(blocks) for part in range(10)}


def test_a_deep_model_has_no_more_series_than_a_shallow_one_and_keeps_its_worst_layer():
    layers = deep_model(100) | {"h.57.fc3": (stats([-16376.0]), stats([0.0, 1.0]))}
    figures = numerics_figures(numerics_row(7, layers))
    assert figures.keys() == numerics_figures(numerics_row(7, deep_model(11))).keys()
    assert len(figures) < 200
    assert figures["activations_headroom_bits/h.N.fc3"] == figures["numerics/activations_headroom_bits"] == 2
    assert figures["activations_mean/h.N.fc3"] == -16376
    assert (figures["gradients_zero_share/h.N.fc3"], figures["gradients_zero_share/h.N.fc4"]) == (0.5, 0)
    assert figures["worst_layer/activations_headroom_bits"] == figures["worst_layer/gradients_zero_share"] == "h.57.fc3"
