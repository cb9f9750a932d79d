import numpy as np
import pytest

from quadmix.valset.variance import PassageSample


def test_single_items_give_the_textbook_stratified_variance():
    values, task = np.random.default_rng(0).normal(size=12), np.repeat([0, 1], 6)
    sample = PassageSample(task, np.arange(12), np.full(12, 1 / 12))
    expected = (values[:6].var(ddof=1) + values[6:].var(ddof=1)) / 6 / 4
    assert sample.variance(values + 9 * task).value == pytest.approx(expected)
    assert sample.freedom == pytest.approx(10)


def test_tasks_of_one_passage_are_measured_against_each_other():
    values, task = np.random.default_rng(0).normal(size=5), np.repeat(np.arange(5), 8)
    assert PassageSample(task, task, np.full(40, 1 / 40)).variance(values[task]) == pytest.approx(
        (values.var(ddof=1) / 5, 4)
    )


@pytest.mark.parametrize("seed", range(10))
def test_any_design_has_no_downward_bias_and_the_freedom_of_its_quadratic_form(seed):
    random = np.random.default_rng(seed)
    task, passage = random.choice(4, 30, p=[0.6, 0.3, 0.05, 0.05]), random.geometric(0.3, 30)
    weights = random.random(4)[task]
    weights /= weights.sum()
    sample, errors = PassageSample(task, passage, weights), np.unique(passage)[:, None] == passage
    # The variance is a quadratic form in the passages' errors, and sums and differences reveal its matrix.
    form = np.array(
        [[sample.variance(1.0 * a + b).value - sample.variance(1.0 * a - b).value for a in errors] for b in errors]
    )
    assert sample.freedom == pytest.approx(np.trace(form) ** 2 / (form**2).sum())
    assert np.trace(form) / 4 >= 0.9 * ((errors @ weights) ** 2).sum()
