import numpy as np
import pytest

from quadmix.config.commands import RunConfig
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
    assert width >= plan.search_proxy.tokens / plan.tokens and plan.unseen_share == 1
    for start, stop in plan.verdict_windows:
        assert width <= start and stop <= 1 + 1e-12 and stop - start == pytest.approx(width)


def test_a_proxy_of_most_of_the_budget_reports_the_overlap():
    assert plan_for(10**9, tokens="100M", proxy_tokens="80M").unseen_share == pytest.approx(0.25)


def test_a_quick_target_is_small_but_lists_all_clean_items_of_core(shared_data):
    settings = RunConfig(eval_bundle=shared_data / "eval_bundle", quick=True)
    target = load_target(settings, scale_for(settings, "cpu"))
    assert 28_000 < target.search.scored.sum() + target.held_out.scored.sum() < 34_000
    assert np.diff(target.search.offsets).max() == 128
    assert not set(target.search.passage.tolist()) & set(target.held_out.passage.tolist())
    assert len(target.held_out) < 2000 and len(target.clean_ids) == pytest.approx(80_995 / 5, rel=0.02)
