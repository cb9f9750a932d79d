import numpy as np
import pytest
from scipy.optimize import brentq

from quadmix.config.named_values import named_values, parse_task_weights
from quadmix.errors import QuadmixError
from quadmix.search.limits import ShareLimits

NAMES = ["web", "lang=en", "Books"]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (None, [1, 1, 1]),
        (["web=10%", "0.5"], [0.1, 0.5, 0.5]),
        (["lang=en=2", "books = 0"], [1, 2, 0]),
        ({"web": 3}, [3, 1, 1]),
        ("web=2", [2, 1, 1]),
        (0.25, [0.25, 0.25, 0.25]),
    ],
)
def test_named_values(given, expected):
    assert named_values(given, NAMES, 1.0, "--task-weight").tolist() == expected


TASKS = ["mmlu_law:rc", "mmlu_art:rc", "mmlupro", "arc", "arc_easy", "code:c++", "code:go", "a*"]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("MMLU*=2", [2, 2, 2, 1, 1, 1, 1, 1]),
        ("mmlu=3", [1.5, 1.5, 1, 1, 1, 1, 1, 1]),
        (["mmlu_art:rc=0", "mmlu=3", "*=0.5"], [3, 0, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5]),
        (["*:rc=4", "mmlu*=2", "0"], [4, 4, 2, 0, 0, 0, 0, 0]),
        (["arc=5", "a*=7"], [1, 1, 1, 5, 1, 1, 1, 7]),  # a name is never a family or a pattern
        (["code+arc+mmlup*=8"], [1, 1, 2, 2, 1, 2, 2, 1]),
        ({"code:c++": 0, "*c++": 9}, [1, 1, 1, 1, 1, 0, 1, 1]),
        (["arc=2", "arc=3"], [1, 1, 1, 3, 1, 1, 1, 1]),
    ],
)
def test_task_weights_take_patterns_and_families(given, expected):
    assert parse_task_weights(given, TASKS).tolist() == expected


@pytest.mark.parametrize(("given", "cause"), [("gsm*=1", "'gsm\\*'"), ("mml=1", "'mml'"), ("arc+cod=1", "'cod'")])
def test_a_pattern_or_family_that_covers_nothing_is_refused(given, cause):
    with pytest.raises(QuadmixError, match=f"names {cause}, which is not known"):
        parse_task_weights(given, TASKS)


def test_share_limits_take_patterns_but_no_families():
    assert ShareLimits.parse(None, "code:*=10%", TASKS).high.tolist() == [1, 1, 1, 1, 1, 0.1, 0.1, 1]
    with pytest.raises(QuadmixError, match="'code', which is not known"):  # it would pass for a limit on their sum
        ShareLimits.parse(None, "code=10%", TASKS)


@pytest.mark.parametrize(
    ("low", "high", "capacity", "cause"),
    [
        (["code=0.1"], [], None, "'web', 'lang=en', 'Books'"),
        (["web=-1"], [], None, "cannot use '-1'"),
        (["web=nan"], [], None, "cannot use 'nan'"),
        (["web"], [], None, "NAME=VALUE"),
        ([], ["web=30"], None, "above 1"),
        (["web=0.5"], ["web=0.4"], None, "above its --max-share"),
        (["0.4"], [], None, "add up to 120%"),
        ([], ["0.3"], None, "add up to 90%"),
        (["web=0.5"], [], [0.2, 5, 5], "only 20%"),
        ([], ["web=0.5"], [5, 0.1, 0.1], "only 70%.*--max-share"),
    ],
)
def test_limits_that_cannot_be_met_name_the_cause(low, high, capacity, cause):
    with pytest.raises(QuadmixError, match=cause):
        ShareLimits.parse(low, high, NAMES, capacity and np.array(capacity))


@pytest.mark.parametrize(
    ("low", "high", "shares", "expected"),
    [
        ([], ["web=0.4"], [0.7, 0.2, 0.1], [0.4, 0.4, 0.2]),
        (["Books=0.2"], [], [3, 1, 0], [0.6, 0.2, 0.2]),
        ([], ["web=0.4"], [1, 0, 0], [0.4, 0.3, 0.3]),
        ([], [], [0, 0, 0], [1 / 3] * 3),
        (["web=1"], [], [0.2, 0.3, 0.5], [1, 0, 0]),
        ([], ["0.5", "Books=0"], [0.2, 0.3, 0.5], [0.5, 0.5, 0]),
    ],
)
def test_projection_by_hand(low, high, shares, expected):
    assert ShareLimits.parse(low, high, NAMES).project(np.array(shares)) == pytest.approx(expected)


def test_projection_agrees_with_root_finding_and_keeps_valid_shares():
    random = np.random.default_rng(0)
    for _ in range(300):
        inside = random.dirichlet(np.ones(6))
        limits = ShareLimits(inside * random.random(6), inside + random.random(6) * 0.2)
        shares = random.dirichlet(np.full(6, 0.3))
        log_scale = brentq(lambda t, s=shares, b=limits: np.clip(np.exp(t) * s, b.low, b.high).sum() - 1, -50, 200)
        assert limits.project(shares) == pytest.approx(np.clip(np.exp(log_scale) * shares, limits.low, limits.high))
        assert (limits.project(inside) == inside).all()
        sparse = limits.project(shares * (random.random(6) < 0.5))
        assert sparse.sum() == pytest.approx(1)
        assert (limits.low <= sparse).all() and (sparse <= limits.high).all()
