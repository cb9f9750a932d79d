import numpy as np
import pytest

from quadmix.config.commands import RunConfig
from quadmix.errors import QuadmixError
from quadmix.experiment.plan import make_plan, scale_for
from quadmix.experiment.target import load_target


def plan_for(corpus_tokens, device="cuda", **options):
    settings = RunConfig(**options)
    return make_plan(settings, scale_for(settings, device), 10**6, corpus_tokens, vocabulary=50_277)


def test_the_defaults_on_a_gpu_are_the_papers():
    plan = plan_for(600 * 10**9, method="paper")
    assert (plan.tokens, plan.proxies, plan.search_proxy.tokens) == (30 * 10**9, 3000, 10**9)
    assert (plan.search_proxy.preset, plan.search_proxy.shape.vocabulary) == ("1m", 50_432)
    assert plan.search_window == (0, pytest.approx(1 / 30))  # so a proxy repeats documents as the output does


@pytest.mark.parametrize("seed", range(30))
def test_the_verdict_draws_on_unseen_documents_by_default(seed):
    random = np.random.default_rng(seed)
    corpus = int(10 ** random.uniform(6, 13))
    options = {"tokens": int(corpus * 10 ** random.uniform(-2.5, 0.6)), "quick": seed % 3 == 0}
    plan = plan_for(corpus, ("cpu", "cuda")[seed % 2], **options)
    width = plan.search_window[1]
    assert width >= plan.search_proxy.tokens / plan.tokens and plan.rungs[0].unseen_share(plan.search_window) == 1
    for start, stop in plan.rungs[0].windows:
        assert width <= start and stop <= 1 + 1e-12 and stop - start == pytest.approx(width)


def test_a_proxy_of_most_of_the_budget_reports_the_overlap():
    plan = plan_for(10**9, tokens="100M", proxy_tokens="80M")
    assert plan.rungs[0].unseen_share(plan.search_window) == pytest.approx(0.25)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("corpus", [10**6, 23 * 10**6, 10**9, 600 * 10**9])
@pytest.mark.parametrize("proxy", [None, "tiny", "20m"])
def test_the_default_ladder_has_a_plain_proxy_of_ten_times_the_compute(device, corpus, proxy):
    plan = plan_for(corpus, device, proxy=proxy)
    first, top = plan.rungs
    assert first.proxy == plan.search_proxy
    assert top.compute >= 10 * first.compute or (top.proxy.preset, top.proxy.tokens) == ("85m", plan.tokens)
    assert not top.proxy.training.prior and top.proxy.start is None and top.proxy.tokens <= plan.tokens
    for start, stop in top.windows:  # each selects enough, so that no document repeats more than in the output
        assert start >= 0 and stop <= 1 + 1e-12 and (stop - start) * plan.tokens >= top.proxy.tokens - 1
    assert len(plan_for(corpus, device, proxy=proxy, quick=True).rungs) == 1


def test_the_rungs_that_are_named_are_the_ladder_in_order_of_compute():
    plan = plan_for(10**9, "cpu", quick=True, verdict_proxy=["1M:2m", "tiny", "tiny:320k", "tiny:1M"])
    found = [(rung.proxy.preset, rung.proxy.tokens, rung.proxy.training.prior) for rung in plan.rungs]
    assert found == [("tiny", 320_000, True), ("tiny", 10**6, False), ("1m", 2 * 10**6, False)]
    for wrong, message in {"huge": "not a choice", "1m:lots": "not a size", "1m:1B": "more than the budget"}.items():
        with pytest.raises(QuadmixError, match=message):
            plan_for(10**9, verdict_proxy=wrong)


def test_random_data_is_not_measured_past_what_the_corpus_can_give():
    assert plan_for(10**9, tokens="1.5B").multiples == (2, 0.5, 0.25)


def test_a_quick_target_is_small_but_lists_all_clean_items_of_core(shared_data):
    settings = RunConfig(eval_bundle=shared_data / "eval_bundle", quick=True)
    target = load_target(settings, scale_for(settings, "cpu"))
    assert 28_000 < target.search.scored.sum() + target.held_out.scored.sum() < 34_000
    assert np.diff(target.search.offsets).max() == 128
    assert not set(target.search.passage.tolist()) & set(target.held_out.passage.tolist())
    assert len(target.held_out) < 2000 and len(target.clean_ids) == pytest.approx(80_995 / 5, rel=0.02)
