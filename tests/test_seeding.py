import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from tilt_hf.seeding import Categorical, Dice, Stream, epoch_order, permuted_indices, stream_key


@given(st.integers(1, 20), st.integers(0, 30), st.integers(1, 10))
def test_rows_do_not_depend_on_where_reading_starts(width, start, count):
    stream = Stream(3, "a", width=width)
    assert np.array_equal(stream.rows(start, start + count), stream.rows(0, 40)[start:][:count])


def test_neighbouring_seeds_and_labels_share_no_draws():
    addresses = [(0, "a"), (1, "a"), (0, "b"), (0, "a", 0)]
    draws = np.concatenate([Stream(*address, width=4).rows(0, 100) for address in addresses])
    assert len(np.unique(draws)) == draws.size


@given(st.lists(st.sampled_from([0, 1e-9, 1e-5, 0.3, 1, 40]), min_size=1).filter(any))
def test_categorical_equals_a_plain_search(weights):
    bounds = np.floor(np.cumsum(weights) / np.cumsum(weights)[-1] * 2**32)
    edges = np.concatenate([bounds - 1, bounds, [0]]).clip(0, 2**32 - 1).astype(np.uint32)
    draws = np.concatenate([edges, Stream(0, width=500).rows(0, 1)[0]])
    expected = [int((bounds <= draw).sum()) for draw in draws]
    assert Categorical(np.array(weights))(draws).tolist() == expected


@given(st.integers(1, 300), st.integers(0, 5))
def test_each_epoch_visits_every_item_once(size, seed):
    order = epoch_order(seed, size, 0, 3 * size)
    assert (np.sort(order.reshape(3, size)) == np.arange(size)).all()
    assert np.array_equal(epoch_order(seed, size, size // 2, 2 * size), order[size // 2 : 2 * size])


def test_the_shuffle_has_no_favourite_place():
    firsts = [permuted_indices(np.arange(2), 37, stream_key(seed)) for seed in range(1500)]
    first, second = np.array(firsts).T
    assert stats.chisquare(np.bincount(first, minlength=37)).pvalue > 0.001
    assert stats.chisquare(np.bincount((second - first) % 37)[1:]).pvalue > 0.001


@given(st.integers(0, 99), st.integers(0, 30), st.integers(0, 30))
def test_distinct_items_are_the_start_of_a_plain_shuffle(seed, size, spare):
    items, dice = range(5, 5 + size + spare), Dice.seeded(seed)
    pool = list(items)
    for index in range(size):
        other = dice.between(index, len(pool) - 1)
        pool[index], pool[other] = pool[other], pool[index]
    for given_as in (items, list(items), dict.fromkeys(items)):
        assert Dice.seeded(seed).distinct(given_as, size) == pool[:size]
