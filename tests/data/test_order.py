import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.data.order import shuffled, spread

quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)
seeds = st.integers(0, 2**32 - 1)


@quick
@given(st.integers(1, 3000), seeds, st.integers(0, 10**6))
def test_each_epoch_is_a_permutation(count, seed, epoch):
    assert sorted(shuffled(range(epoch * count, (epoch + 1) * count), count, seed)) == list(range(count))


@quick
@given(st.integers(1, 10**12), seeds, st.lists(st.integers(0, 10**13), max_size=8))
def test_a_sample_depends_only_on_seed_and_position(count, seed, positions):
    alone = [shuffled([position], count, seed)[0] for position in positions]
    assert shuffled(positions, count, seed).tolist() == alone
    assert all(0 <= window < count for window in alone)


def test_epochs_seeds_and_neighbours_are_unrelated():
    count = 10_000
    first, second = shuffled(range(2 * count), count, seed=0).reshape(2, count)
    orders = [np.arange(count), first, np.roll(first, 1), second, shuffled(range(count), count, seed=1)]
    # Independent orders correlate with a standard deviation of 0.01.
    assert np.abs(np.corrcoef(orders) - np.eye(5)).max() < 0.04


def test_the_order_is_the_same_in_every_release():
    """Runs in progress resume from a position alone. If this fails, mend the code and leave the values."""
    assert shuffled(range(20), 10, seed=0).tolist() == [2, 4, 5, 6, 7, 3, 0, 8, 9, 1, 5, 4, 0, 9, 7, 1, 3, 2, 8, 6]
    assert shuffled([0, 1, 10**12], 10**9 + 7, seed=1234).tolist() == [670752853, 371840886, 473529201]
    assert spread(range(5), 1000).tolist() == [0, 619, 238, 857, 476]


@quick
@given(st.integers(1, 3000))
def test_the_validation_order_is_a_permutation(count):
    assert sorted(spread(range(count), count)) == list(range(count))


def test_the_first_validation_windows_cover_the_held_out_part():
    assert np.diff([*sorted(spread(range(50), 100_000)), 100_000]).max() < 2 * 100_000 / 50
