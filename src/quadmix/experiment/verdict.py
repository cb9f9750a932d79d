"""The third stage: compare recipes and baselines on held-out items with proxies of rising size, and choose one.

The first rung trains every arm; each later one only the leaders and the user's. The largest gives the headline.
`experiment.ladder` trains, and the statistics are in `search.verdict` and `search.ladder`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from quadmix.base.arrays import Floats
from quadmix.base.sizes import format_size
from quadmix.experiment.given import keeps_to_limits
from quadmix.experiment.ladder import Ladder, TrainedRung, discard_checkpoints, verdict_pool
from quadmix.experiment.prepare import PreparedRun
from quadmix.experiment.trials import Trial, window_copies
from quadmix.io.storage import fingerprint
from quadmix.recipe.recipe import Recipe
from quadmix.results import Verdict
from quadmix.results.arms import is_first_look
from quadmix.search.ladder import TRENDS, arms_going_up, gains_over_random, token_multiple, trend
from quadmix.search.verdict import RANDOM, baselines, choose, controls, decide, describe_arms, ranking, subject
from quadmix.selection.in_memory import Documents
from quadmix.trainer.losses import TASK_MEANS_NOTE, are_task_means


@dataclass(frozen=True)
class Judged:
    """`losses` and `trials` are the largest rung's. A stopped arm has only the first seeds."""

    recipe: Recipe  # the chosen arm's
    record: Verdict
    losses: dict[str, Floats]  # each arm's, [seeds, held-out documents]
    trials: dict[str, list[Trial]]

    def discard_checkpoints(self) -> None:
        """One proxy of the chosen arm and one of random stay, for `score` and `eval`."""
        kept = {self.trials[name][0].folder for name in (self.record.chosen, RANDOM)}
        discard_checkpoints(trial for trials in self.trials.values() for trial in trials if trial.folder not in kept)


def verdict(
    searched: Mapping[str, Recipe],
    run: PreparedRun,
    untrained: Mapping[str, Floats] | None = None,
    also_scored: Sequence[Path] = (),
    allows: Callable[[Recipe], bool] = lambda _: True,
) -> Judged:
    """The first of `searched` is chosen, unless another arm is ahead beyond noise. With none, the best given one is.

    `untrained` has the held-out losses of baselines that need no proxy. The largest rung's first seeds are
    `also_scored` on further sets. A baseline that `allows` refuses must be beaten, but is never chosen.
    """
    space, untrained, given = run.space, untrained or {}, {name: arm.recipe for name, arm in run.given.items()}
    documents = Documents.from_pool(verdict_pool(run, run.plan.rungs[0]), run.runner.seed)
    rivals = baselines(space, documents) if searched else controls(space)
    recipes = {name: recipe.match(space.domains, space.criteria) for name, recipe in searched.items()} | given | rivals
    selections = _selections(recipes, run, documents, searched) | dict.fromkeys(untrained, _UNTRAINED)
    barred = dict.fromkeys(untrained, "")  # with the reason that the summary gives
    if searched:
        barred |= {name: "breaks --max-regression" for name in rivals if not allows(recipes[name])}
        outside = [name for name in given if not keeps_to_limits(given[name], selections[name]["shares"], space)]
        barred |= dict.fromkeys(outside, "breaks a limit on shares or repeats")
        for name in rivals:
            selections[name]["over_max_regression"] = name in barred

    named = list(searched or given)
    ladder = Ladder(run, named, recipes.keys() - {named[0], RANDOM, *given}, untrained)
    rungs, chosen, names = list[TrainedRung](), named[0], list(recipes)
    for number, _ in enumerate(run.plan.rungs):
        is_last = number == len(run.plan.rungs) - 1
        top = ladder.train(number, {name: recipes[name] for name in names}, also_scored if is_last else ())
        rungs.append(top)
        chosen = choose(top.arms, chosen, barred) if searched else min(named, key=top.arms.loss)
        if not is_last:
            names = arms_going_up(top.arms, [named[0], chosen, *given])
            # What was chosen on a smaller proxy is the rival to beat, so it takes every seed.
            ladder = Ladder(run, named, ladder.stoppable - {chosen}, untrained)

    record = _record(run, rungs, chosen) | {"selections": selections}
    record["token_multiple"] = _token_multiple(ladder, top, [chosen, named[0], *given])
    record["summary"] = _summary(record, run, top, barred)
    # A run's recipe has curves, also where it came as shares.
    return Judged(replace(recipes[chosen], shares=None), Verdict(record), top.arms.losses, top.trials)


_UNTRAINED: dict[str, Any] = {"role": "untrained", "source": None, "shares": None, "same_as": None}


def _selections(
    recipes: dict[str, Recipe], run: PreparedRun, documents: Documents, searched: Mapping[str, Recipe]
) -> dict[str, dict[str, Any]]:
    """What each arm is. Its shares are those that it takes from `documents`."""
    selections, first_of = {}, dict[str, str]()
    for name, recipe in recipes.items():
        copies = window_copies(documents, recipe, run.plan.tokens / run.runner.index.domain_tokens.sum())
        tokens = np.bincount(documents.domain, copies * documents.tokens, len(documents.domains))
        first = first_of.setdefault(fingerprint(recipe.to_json()), name)
        selections[name] = {
            "role": "searched" if name in searched else "given" if name in run.given else "baseline",
            "source": run.given[name].source if name in run.given else None,
            "shares": dict(zip(documents.domains, (tokens / (tokens.sum() or 1)).tolist(), strict=True)),
            "same_as": None if first == name else first,
        }
    return selections


def _record(run: PreparedRun, rungs: list[TrainedRung], chosen: str) -> dict[str, Any]:
    top, proxy, held_out = rungs[-1].arms, rungs[-1].rung.proxy, run.target.held_out
    models = f"proxies of {format_size(proxy.shape.body_parameters)} parameters"
    models = f"the trainer's {proxy.preset} models" if run.runner.engine.trainer else models
    models = f"branches of {proxy.preset}" if run.base else models
    size = f", with {models} trained on {format_size(proxy.tokens)} tokens"
    if chosen in top.named and chosen in run.given:
        order = ranking(top, chosen, size)
        record = decide(top, chosen, size * (size not in order), all_baselines=False)
        record["summary"] = order + record["summary"]
    else:
        record = decide(top, chosen, size, all_baselines=top.baselines == rungs[0].arms.baselines)
    means_only = run.runner.engine.trainer and any(are_task_means(held_out, arm) for arm in top.losses.values())
    record["rungs"] = [_rung_record(run, rung, chosen) for rung in rungs]
    return record | {
        **{key: record["rungs"][-1][key] for key in ("arms", "unseen_share", "diverged")},
        "documents": len(held_out),
        "covers_items": not means_only,
        "trend": trend(rungs[0].arms, top, top.named[0] if chosen == RANDOM else chosen) if rungs[1:] else None,
        "pairs": {a: {b: asdict(top.pair(a, b)) for b in top.losses if b != a} for a in top.losses},
    }


def _rung_record(run: PreparedRun, trained: TrainedRung, chosen: str) -> dict[str, Any]:
    rung, arms = trained.rung, describe_arms(trained.arms, run.target.held_out)
    for name, arm in arms.items():
        arm["proxies"] = [trial.folder.name for trial in trained.trials.get(name, [])]
    return {
        "proxy": rung.proxy.preset,
        "tokens": rung.proxy.tokens,
        "parameters": rung.proxy.shape.body_parameters,
        "compute": rung.compute / run.plan.rungs[0].compute,
        "seeds": len(rung.windows),
        "unseen_share": rung.unseen_share(run.plan.search_window),
        "diverged": trained.diverged,
        "arms": arms,
        "comparisons": decide(trained.arms, chosen)["comparisons"],
    }


def _token_multiple(ladder: Ladder, top: TrainedRung, wanted: list[str]) -> dict[str, Any] | None:
    """Random data is measured as far as the `wanted` arms need. Every arm with all its seeds is then read off."""
    if not (curve := ladder.random_curve(top, [name for name in wanted if name != RANDOM])):
        return None
    arms, tokens = top.arms, top.rung.proxy.tokens
    by_seed = {multiple: losses @ arms.weights for multiple, losses in (curve | {1.0: arms.losses[RANDOM]}).items()}
    names = [name for name in top.trials if name != RANDOM and not arms.is_stopped(name)]
    return {
        "measured": [
            {"multiple": times, "tokens": round(times * tokens), "loss": float(seeds.mean()), "seeds": seeds.tolist()}
            for times, seeds in sorted(by_seed.items())
        ],
        "arms": {name: token_multiple(gains_over_random(arms, name, curve)) for name in names},
    }


def _summary(record: dict[str, Any], run: PreparedRun, top: TrainedRung, barred: dict[str, str]) -> str:
    text, chosen, first, rungs = record["summary"], record["chosen"], top.arms.named[0], record["rungs"]
    if chosen != first and record["selections"][chosen]["role"] == "searched":
        where = "" if top.arms.gain(first, chosen).high < 0 else " with smaller proxies"
        text += f" It did better than {subject(first)}{where}, so the dataset is its selection."
    if record["token_multiple"] and chosen != RANDOM:
        text += f" To reach its loss, random data needs {record['token_multiple']['arms'][chosen]['text']} the tokens."
    for name, reason in barred.items():
        if reason and name in top.trials and top.arms.gain(chosen, name).high < 0:
            text += f" The selection {name} did better on the target, but was not written because it {reason}."
    if record["trend"]:
        arm = first if chosen == RANDOM else chosen
        gains = [rung["comparisons"][first if chosen == RANDOM else RANDOM]["gain"] for rung in (rungs[0], rungs[-1])]
        before, after = (-gain if chosen == RANDOM else gain for gain in gains)
        text += f" The gain of {arm} over random {TRENDS[record['trend']]}: {before:+.3f} nats, then {after:+.3f} with"
        text += f" {rungs[-1]['compute']:.3g} times the compute."
    return text + TASK_MEANS_NOTE * (not record["covers_items"]) + _caveat(run, rungs[-1])


def _caveat(run: PreparedRun, top: dict[str, Any]) -> str:
    """For a verdict whose largest rung is too small to stand for the user's model."""
    if not is_first_look(top, by_trainer := bool(run.runner.engine.trainer)):
        return ""
    doubt, remedy = "a first look, with small proxies", "add a larger --verdict-proxy"
    if run.base:
        doubt, remedy = "a first look, with short branches", "raise --proxy-tokens"
    elif run.plan.verdict_proxy.training.prior and not by_trainer:
        doubt = "weak evidence: so small a proxy learns little more than word frequencies"
    return f" That is {doubt}. Before a large run, {remedy}{' or drop --quick' * run.config.quick}."
