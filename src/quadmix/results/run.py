"""The results of `run`, `compare` and `demo` as lines and tables."""

import shlex
from datetime import timedelta
from pathlib import PurePath
from typing import Any

from quadmix import results
from quadmix.base.messages import first_few
from quadmix.base.sizes import format_size
from quadmix.results.arms import held_back_by, model_of, rungs_of, share_ranges, shares_by_domain, written_arm
from quadmix.results.tables import Parts, figure, first_rows, table_of

_AFTER_DEMO = """
To try it on your own text:
  quadmix annotate YOUR_CORPUS --val-set core -o annotated
  quadmix run annotated --domain cluster --quality target_value --quality word_share --quick -o run"""


def run_parts(result: results.RunResult) -> Parts:
    if "estimate" in result:
        yield from _dry_run(result)
    elif isinstance(result, results.DemoResult):
        yield from (*_details(result), "", result.verdict.summary, *_AFTER_DEMO.splitlines())
    else:
        yield from (result.verdict.summary, "", *_details(result))


def _details(result: results.RunResult) -> Parts:
    yield from (*_arms(result), *_ladder(result), *_effects(result), *_shares(result), *_spans(result.val_set))
    if "search" in result:
        yield from _search(result)
    else:
        yield from ("A small proxy's loss is evidence about a large model, not proof.", "")
    yield f"Report:  {result.report}"


def _plus_minus(entry: dict[str, Any], key: str = "gain", scale: int = 1, form: str = ".3f") -> str:
    """For a symmetric interval."""
    spread = "" if entry["low"] is None else f"±{scale * (entry['high'] - entry['low']) / 2:{form}}"
    return f"{scale * entry[key]:+{form}}{spread}"


def _with_ends(gain: dict[str, float]) -> tuple[str, str]:
    return f"{gain['gain']:+.3f}", f"{gain['low']:+.3f} to {gain['high']:+.3f}"


def _arms(result: results.RunResult) -> Parts:
    verdict, rung = result.verdict, rungs_of(result)[-1]
    reference, gains = written_arm(verdict)
    rows = [
        (
            name + f" (stopped at {len(arm.seeds)} seeds)" * arm.get("stopped", False),
            f"{arm.loss:.3f}",
            *(_with_ends(gains[name]) if name in gains else ()),
        )
        for name, arm in verdict.arms.items()
    ]
    yield f"Held-out loss of {model_of(result, rung)}, and how far it is above {reference}'s"
    header = (f"{verdict.documents:,} items, {rung['seeds']} seeds", "Loss", "Above", "95% interval")
    yield table_of("", header, rows, wrap=False)
    if multiples := (verdict.get("token_multiple") or {}).get("arms"):
        texts = [(name, entry["text"]) for name, entry in multiples.items()]
        yield table_of("", ("Selection", "Random tokens for the same loss"), texts)


def _ladder(result: results.RunResult) -> Parts:
    if len(rungs := rungs_of(result)) > 1:
        arm, rows = result.verdict.chosen, []
        rival = result.verdict.against if arm == "random" else "random"
        for rung in rungs:
            name = f"{rung['proxy']}, {format_size(rung['tokens'])} tokens"
            rows.append((name, f"{rung['compute']:.3g}x", *_with_ends(rung["comparisons"][rival])))
        yield f"The gain of {arm} over {rival}, by size of model"
        yield table_of("", ("Proxy", "Compute", "Gain", "95% interval"), rows, wrap=False)


def _effects(result: results.RunResult) -> Parts:
    effects = result.verdict.get("effects") or {}
    general, options = ((effects.get(name) or {}).get("arms", {}) for name in ("general", "options"))
    columns = {"General text": {arm: _plus_minus(gain) for arm, gain in general.items()}}
    for name in ("right", "wrong"):
        columns[name.title()] = {arm: f"{gains[name]['gain']:+.3f}" for arm, gains in options.items()}
    columns["Margin"] = {arm: _plus_minus(gains["margin"]) for arm, gains in options.items()}
    columns["Accuracy"] = {arm: _plus_minus(gains["accuracy"], "gain", 100, ".1f") for arm, gains in options.items()}
    if columns := {name: cells for name, cells in columns.items() if cells}:
        yield "What else moved: gains over random in nats, with 95% intervals. Above zero is better."
        if options:
            yield "Right and Wrong are the options of held-out questions. Accuracy is in points."
        rows = [(arm, *(cells[arm] for cells in columns.values())) for arm in general or options]
        yield table_of("", ["Selection", *columns], rows, wrap=False)
    if forgetting := result.get("base", {}).get("forgetting"):
        yield f"Forgetting: the rise in loss on {forgetting['data']}, from {forgetting['untouched']:.3f} untouched"
        rises = [(arm, _plus_minus(entry, "rise")) for arm, entry in forgetting["arms"].items()]
        yield table_of("", ["Selection", "Rise"], rises)


def _shares(result: results.RunResult) -> Parts:
    if "domains" not in result:
        arms, domains = shares_by_domain(result.verdict)
        rows = [(name, *(f"{share:.1%}" for share in shares)) for name, shares in domains]
        yield from first_rows("Share of tokens", ["Domain", *arms], rows)
        return
    ranges = {name: [f"{each['low']:.1%} to {each['high']:.1%}"] for name, each in share_ranges(result).items()}
    by_share = sorted(result.domains.items(), key=lambda item: (-item[1].share_after, -item[1].share_before))
    rows = [
        (name, f"{row.share_before:.1%}", f"{row.share_after:.1%}", *ranges.get(name, ())) for name, row in by_share
    ]
    yield from first_rows("Share of tokens", ["Domain", "Corpus", "Dataset", *["In refits"] * bool(ranges)], rows)


def _search(result: results.RunResult) -> Parts:
    search = result.search
    if bounded := held_back_by(result):
        option = f"--max-regression {search['max_regression']['limit']:g}"
        yield f"{option} held the search back on {first_few(bounded)}. Raise it for a narrower dataset."
    yield "Spread across recipes / noise across seeds (near 1 tells nothing apart):"
    for strategy, row in search["signal_and_noise"].items():
        yield f"  {strategy:<13}{row['spread']:.3f} / {row['noise']:.3f} = {figure(row['ratio'], '.1f')}"
    if (fit := search["cross_validation"]["spearman"]) is not None:
        yield f"The fit ranks proxies that it has not seen at Spearman {fit:.2f}."
    if (unseen := result.verdict.unseen_share) < 0.999:
        yield f"The search had seen {1 - unseen:.0%} of the verdict's documents; its proxies need that much data."
    yield "A small proxy's loss is evidence about a large model, not proof."
    yield "The search used this set's items. For a clean final evaluation, ask only those that it held out:"
    command = "score" if list(search["signal_and_noise"]) == ["whole"] else "eval"  # plain text has no questions
    yield f"  quadmix {command} MODEL --held-out-of {shlex.quote(str(PurePath(result.held_out_ids).parent))}"
    yield ""
    yield f"Dataset: {result.dataset} ({result.documents:,} documents, {result.tokens:,} tokens)"
    yield f"Recipe:  {result.recipe}"


def _spans(valset: dict[str, Any]) -> Parts:
    if valset["strategy"] == "auto":
        rows = [(task, span) for task, span in valset["spans"].items() if span not in ("answer", "text")]
        yield from first_rows("Chosen spans", ("Task", "Scored on"), rows)


def _dry_run(result: results.RunResult) -> Parts:
    plan, valset, cost = result.plan, result.val_set, result.estimate
    about = "an estimated " * result.corpus["estimated"]
    yield f"Output:   {format_size(plan['tokens'])} of {about}{format_size(result.corpus['tokens'])} tokens"
    yield f"Target:   {valset['name']}, {valset['search_documents']:,} items, {valset['held_out_documents']:,} held out"
    yield from _spans(valset)
    if plan["proxies"]:
        yield (
            f"Search:   {plan['method']}, {plan['proxies']} {plan['search_proxy']} proxies of "
            f"{format_size(plan['proxy_tokens'])} tokens, from {plan['pool_share']:.3g} of the corpus"
        )
    for rung in cost["rungs"]:
        yield f"Verdict:  {rung['proxy']} proxies on {rung['seeds']} seeds, of {format_size(rung['tokens'])} tokens"
    yield f"Training: about {cost['trainings']} proxies, {cost['at_once']} at once on {plan['device']}"
    if cost["seconds"] is None:
        yield "Time:     that of your trainer, which is not known"
    else:
        stages = ", ".join(f"{stage} {timedelta(seconds=each)}" for stage, each in cost["stages"].items() if each)
        yield f"Time:     about {timedelta(seconds=cost['seconds'])} ({stages})"
    if cost["download_bytes"]:
        yield f"Download: {cost['download_bytes'] / 1e9:.3g} GB"
    yield "Disk:     " + ", ".join(f"{name} {size / 1e9:.3g} GB" for name, size in cost["disk_bytes"].items())
