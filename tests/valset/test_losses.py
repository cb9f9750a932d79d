from dataclasses import replace

import numpy as np
import pytest

from quadmix.valset import losses


@pytest.fixture
def valset(load_rows):
    rows = [("x", "a b"), ("x", "c"), ("y", "d")]
    return load_rows(
        [{"task": task, "category": "both", "context": text + ":", "continuation": text} for task, text in rows]
    )


def test_means_are_over_documents(valset):
    each = losses.document_losses(valset, np.array([1, 3, 4, 9], dtype=np.float32))
    assert each.tolist() == [2, 4, 9]
    means = losses.mean(valset, each)
    assert means.overall == means.categories["both"] == pytest.approx((5, np.std(each, ddof=1) / np.sqrt(3)))
    assert means.tasks["x"] == pytest.approx((3, 1))
    assert means.tasks["y"].value == 9 and np.isnan(means.tasks["y"].standard_error)


def test_copies_of_a_passage_do_not_shrink_the_error(valset):
    values, copies = np.array([2.0, 4, 9]), np.repeat(np.arange(3), 10)
    assert losses.mean(valset.take(copies), values[copies]).overall == pytest.approx(
        losses.mean(valset, values).overall
    )


def test_standard_errors_match_the_spread_over_repeats(valset):
    random, passage = np.random.default_rng(0), np.repeat(np.arange(60), 4)
    many = replace(valset.take(np.zeros(240, dtype=int)), passage=passage.astype(np.uint64))
    found = []
    for _ in range(400):
        sizes = random.integers(1, 20, 240).astype(float)
        nats = sizes * (3 + random.normal(size=60)[passage] + random.normal(size=240))
        other = (nats + random.normal(size=60)[passage] * sizes * 0.1, sizes)
        gap = losses.bits_per_byte_difference(many, other, (nats, sizes))
        found.append(
            [losses.mean(many, nats / sizes).overall, losses.bits_per_byte(many, nats, sizes).overall, gap.overall]
        )
    values, errors = np.transpose(found, (2, 0, 1))
    assert errors.mean(axis=0) == pytest.approx(values.std(axis=0), rel=0.1)


def test_one_large_passage_does_not_hide_its_own_error(valset):
    passage = np.repeat(np.arange(5), [16, 1, 1, 1, 1])
    many = replace(valset.take(np.zeros(20, dtype=int)), passage=passage.astype(np.uint64))
    # Summed over a unit error in each passage, this is the mean squared standard error under independent errors.
    expected = sum(losses.mean(many, 1.0 * (passage == n)).overall.standard_error ** 2 for n in range(5))
    assert expected == pytest.approx(0.8**2 + 4 * 0.05**2, rel=0.01)
