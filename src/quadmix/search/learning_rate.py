"""The learning rate for branches of a pretrained model: the largest that does not hurt its loss on held-out text.

Rates are tried two at a time on a grid of 1, 3, 10, 30..., up or down, until the answer has a worse one above it.
"""

import math
from collections.abc import Callable, Sequence

from quadmix.errors import QuadmixError

RATES = tuple(float(f"{digit}e{power}") for power in range(-8, -1) for digit in (1, 3))
_FIRST = RATES.index(1e-5)
TOLERANCE = 0.005  # nats


def choose_rate(
    untouched: float, measure: Callable[[Sequence[float]], Sequence[float]]
) -> tuple[float, dict[float, float]]:
    """The largest rate whose loss is within `TOLERANCE` of the lowest, `untouched` included, and each rate's loss.

    `measure` trains a proxy at each rate. It gives NaN for one that diverged.
    """
    losses: dict[float, float] = {}
    low = high = first = _FIRST
    while rates := RATES[max(first, 0) : first + 2]:
        losses |= dict(zip(rates, measure(rates), strict=True))
        low, high = min(low, first), max(high, first + 2)
        lowest = min([untouched, *filter(math.isfinite, losses.values())])
        safe = [rate for rate, loss in losses.items() if loss <= lowest + TOLERANCE]
        if safe and (max(safe) < max(losses) or max(safe) == RATES[-1]):
            return max(safe), dict(sorted(losses.items()))
        first = high if safe else low - 2
    raise QuadmixError(
        f"Training raises the base's loss on the corpus at every learning rate down to {RATES[0]:g}. Check the model "
        "and its tokenizer, or give --learning-rate."
    )
