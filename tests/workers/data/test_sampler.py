import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from workers.data.sampler import Mixture, Order, block_rows, examples_in_use
from workers.distributed.process_group import ProcessGroup
from workers.runtime.keyed_random import derive, permutation

IMAGE_BYTES = 64 * 64 * 3
BLOCK_COUNTS = st.integers(1, 300) | st.integers(1100, 1600)


def order_of(count, seed=0):
    rows = block_rows(count, IMAGE_BYTES)
    return Order(np.diff([*range(0, count, rows), count]), rows, seed), rows


def test_the_random_streams_never_change():
    """If they changed, stored runs would no longer resume to the same weights."""
    assert derive(0, "base", 0) == 5888638132621198523
    assert permutation(6, 0, "base", 0).tolist() == [2, 1, 3, 0, 5, 4]
    assert [order_of(20_000)[0][position] for position in (0, 1, 48, 10**9)] == [2948, 5884, 7922, 15530]


@settings(max_examples=30)
@given(BLOCK_COUNTS, st.sampled_from([1, 16, 32]), st.integers(0, 2**40), st.integers(0, 10**6))
def test_every_epoch_is_a_permutation(blocks, rows, seed, epoch):
    sizes = np.random.default_rng(seed).integers(0, rows + 1, blocks)  # held-out rows leave blocks short or empty
    sizes[0] = 1
    order = Order(sizes, rows, seed)
    drawn = [order[epoch * order.count + offset] for offset in range(order.count)]
    assert sorted(drawn) == list(range(sizes.sum()))
    if order.count > 20:
        assert drawn[:20] != [order[(epoch + 1) * order.count + offset] for offset in range(20)]


@settings(max_examples=30)
@given(st.sampled_from([7, 1000, 9000, 200_000]), st.integers(1, 16), st.integers(16, 100), st.integers(0, 10**9))
def test_a_batch_is_the_same_for_any_world_size(count, workers, batch, cursor):
    positions, alone = range(cursor, cursor + batch), order_of(count)[0]
    shares = [ProcessGroup("cpu", rank, workers).local_batch(positions) for rank in range(workers)]
    # Each worker begins here, with no memory of earlier steps.
    together = {position: order[position] for share in shares for order in [order_of(count)[0]] for position in share}
    assert together == {position: alone[position] for position in positions}
    assert sum(map(len, shares)) == batch
    assert max(map(len, shares)) - min(map(len, shares)) <= 1


@pytest.mark.parametrize("count", [9000, 20_000, 200_000])
def test_data_sorted_by_class_mix_as_under_a_full_shuffle(count):
    def mixing(rows):
        classes = np.array(rows[: 125 * 64]).reshape(-1, 64) * 10 // count
        counts = np.array([np.bincount(batch, minlength=10) for batch in classes])
        present = (counts > 0).sum(axis=1).mean()
        return present, np.abs(counts / 64 - 0.1).sum(axis=1).mean(), (np.diff(classes) == 0).mean()

    order, _ = order_of(count)
    present, imbalance, repeats = mixing([order[position] for position in range(8000)])
    _, fair_imbalance, _ = mixing(permutation(count, 1))
    assert present > 9.5
    assert imbalance < 1.4 * fair_imbalance
    assert repeats < 0.15


def test_few_blocks_are_in_use_at_a_time_and_workers_read_their_own():
    order, rows = order_of(count := 50_000)
    blocks = np.array([order[position] // rows for position in range(count)])
    first, last = (np.unique(way, return_index=True)[1] for way in (blocks, blocks[::-1]))
    in_use = ((first <= count // 2) & (count - last > count // 2)).sum() * rows
    assert in_use <= 2 * examples_in_use(count, IMAGE_BYTES) <= count / 10
    assert sum(len(set(blocks[rank::8])) for rank in range(8)) < 1.05 * len(first)


@given(st.lists(st.integers(1, 50) | st.sampled_from([0.1, 0.25, 3.3]), min_size=1, max_size=4), st.integers(0, 10**12))
def test_a_mixture_keeps_its_weights_and_skips_nothing(weights, start):
    drawn = [Mixture(weights)[position] for position in range(start, start + 300)]
    for stream, weight in enumerate(weights):
        own = [within for number, within in drawn if number == stream]
        assert abs(len(own) - 300 * weight / sum(weights)) <= len(weights)
        assert set(np.diff(own)) <= {1}


@given(st.lists(st.integers(1, 40), min_size=1, max_size=4), st.integers(0, 100))
def test_sources_mixed_by_size_give_each_example_once_an_epoch(counts, epoch):
    drawn = [Mixture(counts)[epoch * sum(counts) + offset] for offset in range(sum(counts))]
    assert sorted(drawn) == [(s, epoch * count + offset) for s, count in enumerate(counts) for offset in range(count)]
