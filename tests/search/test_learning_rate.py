import math

import numpy as np
import pytest

from quadmix.errors import QuadmixError
from quadmix.search.learning_rate import RATES, TOLERANCE, choose_rate


@pytest.mark.parametrize("seed", range(30))
def test_the_walk_finds_what_trying_every_rate_would(seed):
    random = np.random.default_rng(seed)
    best, gain = 10 ** random.uniform(-6.5, -1), random.choice([0, 0.02, 1])

    def loss(rate):
        return math.nan if rate > 30 * best else 3 - gain * math.log1p(rate / best) + (gain + 0.01) * rate / best / 2

    rate, tried = choose_rate(3, lambda rates: list(map(loss, rates)))
    lowest = np.nanmin([3, *map(loss, RATES)])
    assert rate == max(each for each in RATES if loss(each) <= lowest + TOLERANCE)
    assert list(tried) == sorted(tried) and tried[rate] <= 3 + TOLERANCE


def test_a_model_that_every_rate_hurts_is_refused():
    with pytest.raises(QuadmixError, match="every learning rate"):
        choose_rate(3, lambda rates: [3.1] * len(rates))
