"""The last stage: join the stages' results into `report.json`, `report.html` and, last of all, `result.json`."""

from importlib.metadata import version
from typing import Any

import orjson

from quadmix.corpus.duplicates.rates import duplicate_rates
from quadmix.corpus.index import CorpusIndex
from quadmix.experiment.folder import HELD_OUT, RECIPE, RESULT
from quadmix.experiment.prepare import PreparedRun
from quadmix.experiment.search import Searched
from quadmix.experiment.verdict import Judged
from quadmix.experiment.write import Written
from quadmix.io.storage import to_json
from quadmix.reporting.gains import gains_by_group, rivals_of
from quadmix.reporting.page import EVIDENCE, PAGE, write_page
from quadmix.results import RunResult


def report(
    run: PreparedRun, searched: Searched | None, judged: Judged, written: Written | None, commands: list[str]
) -> RunResult:
    """`compare` has neither a search nor a dataset."""
    folder, verdict, described = run.runner.folder, judged.record, describe(run)
    summary = verdict.summary + _divergence_note(searched.record["diverged"] if searched else [], verdict.diverged)
    result: dict[str, Any] = {
        "report": folder.path / PAGE,
        "held_out_ids": folder.path / HELD_OUT,
        "verdict": verdict | {"summary": summary},
        "duplicates": duplicate_rates(run.runner.index, run.runner.executor),
    }
    rivals, losses = rivals_of(verdict), judged.losses
    evidence: dict[str, Any] = {
        "commands": commands,
        "rescored_from": run.earlier.result["val_set"]["name"] if run.earlier else None,
        "quadmix": version("quadmix"),
        "rivals": rivals,
        "gains": gains_by_group(losses[verdict.chosen], [losses[rival] for rival in rivals], run.target.held_out),
        "contamination": described["decontamination"],
    }
    if searched and written:
        manifest = written.manifest
        result |= {
            "dataset": manifest.path,
            "recipe": folder.path / RECIPE,
            "documents": manifest.documents,
            "tokens": manifest.tokens,
            "domains": _with_shares(manifest["domains"]),
            "search": searched.record,
        }
        evidence |= {"recipe": manifest.recipe, "contamination": manifest.decontamination, **written.census}
    result, evidence = result | described, folder.write(EVIDENCE, evidence)
    with folder.writing(PAGE) as page:
        write_page(page, orjson.loads(to_json(result)), evidence)  # as `quadmix report` will read it
    return RunResult(folder.write(RESULT, result))


def _divergence_note(in_search: list[str], in_verdict: dict[str, int]) -> str:
    """It is part of the summary, so that the verdict is never shown without it."""
    note = f" {len(in_search)} of the search's proxies diverged, and the fit is without them." if in_search else ""
    if in_verdict:
        arms = ", ".join(f"{count} of {arm}" for arm, count in in_verdict.items())
        note += f" Proxies of the verdict diverged ({arms}); each such seed was replaced for every arm."
    return note


def _with_shares(domains: dict[str, dict[str, int]]) -> dict[str, dict[str, float]]:
    before, after = (sum(row[name] for row in domains.values()) for name in ("tokens_before", "tokens_after"))
    return {
        name: {"share_before": row["tokens_before"] / before, "share_after": row["tokens_after"] / after, **row}
        for name, row in domains.items()
    }


def _sources(index: CorpusIndex) -> list[dict[str, Any]]:
    """Rows are counted before any is left out. A corpus without named sources is one source with no name."""
    folders, sources = {source.name: source.base for source in index.spec.sources}, dict[str | None, Any]()
    for part in index.parts:
        first = {"name": part.source or "", "location": folders.get(part.shard.source, index.spec.base)}
        source = sources.setdefault(part.source, first | {"shards": 0, "rows": 0})
        source["shards"] += part.last
        source["rows"] += part.stop - part.start
    return list(sources.values())


def describe(run: PreparedRun) -> dict[str, Any]:
    """The part of the result that is known before any training."""
    checked = [record.name for record in run.protected.records if run.config.decontaminate]
    index, engine, plan, target = run.runner.index, run.runner.engine, run.plan, run.target
    proxies = {name: getattr(plan, name).preset for name in ("search_proxy", "verdict_proxy")}
    return ({"base": run.base.describe()} if run.base else {}) | {
        "plan": proxies
        | {
            "method": run.config.method,
            "device": engine.trains_on,
            "tokens": plan.tokens,
            "proxies": plan.proxies,
            "proxy_tokens": plan.search_proxy.tokens,
            **({"shared_base_tokens": plan.shared_base.tokens} if plan.shared_base else {}),
            "pool_share": plan.search_window[1],
            "verdict_seeds": len(plan.verdict_windows),
            **({"trainer": engine.trainer} if engine.trainer else {}),
        },
        "corpus": {
            "documents": int(index.domain_documents.sum()),
            "tokens": int(index.domain_tokens.sum()),
            "contaminated_documents": index.contaminated_documents,
            "missing_scores": dict(zip(index.criteria, index.missing_scores.tolist(), strict=True)),
            "skipped_shards": index.spec.skipped_shards,
            "tokenizer": index.tokenizer,
            "estimated": index.estimated,
            "sources": _sources(index),
        },
        "decontamination": {"checked": bool(checked), "targets": checked},
        "val_set": {
            "name": target.search.metadata["name"],
            "strategy": next(iter(target.strategies)),
            "spans": target.spans,
            "objective": target.objective.mean,
            "items_per_task": target.cap,
            "search_documents": len(target.search),
            "held_out_documents": len(target.held_out),
            "categories": dict(zip(target.search.tasks, target.search.categories, strict=True)),
        },
    }
