"""The whole job: target, index, plan, search, verdict, dataset, report."""

from dataclasses import replace
from typing import Any, NamedTuple

import orjson

from quadmix.base.progress import log
from quadmix.base.sizes import format_size
from quadmix.config.commands import RunConfig
from quadmix.config.saving import SavedCommand, saved_values
from quadmix.corpus.index import CorpusIndex, index_corpus
from quadmix.corpus.spec import CorpusSpec
from quadmix.dataset.targets import Protected, protect
from quadmix.dataset.write import check_output, write_dataset
from quadmix.errors import QuadmixError
from quadmix.execution import Executor
from quadmix.experiment.earlier import Earlier
from quadmix.experiment.estimate import estimate_cost
from quadmix.experiment.evidence import gather_evidence
from quadmix.experiment.folder import HELD_OUT, RECIPE, RESULT, RunFolder
from quadmix.experiment.lab import Lab
from quadmix.experiment.plan import make_plan, scale_for
from quadmix.experiment.target import load_target
from quadmix.io.storage import fingerprint, to_json
from quadmix.recipe.recipe import Recipe
from quadmix.reporting.page import EVIDENCE, PAGE, write_page
from quadmix.search.limits import ShareLimits
from quadmix.search.problem import find_method
from quadmix.search.space import Space
from quadmix.tokenizer import load_tokenizer


class Job(NamedTuple):
    """A run that is checked and ready to start."""

    lab: Lab
    protected: Protected
    earlier: Earlier | None  # the run whose proxies take the place of a new search


def corpus_key(index: CorpusIndex) -> str:
    """Changes with the shards' sizes and first texts, but not when they are merely copied or touched."""
    return fingerprint([(str(part.identity), part.shard.size, part.stop) for part in index.parts if part.last])


def prepare(
    corpus: CorpusSpec,
    settings: RunConfig,
    folder: RunFolder,
    executor: Executor,
    device: str,
    earlier: Earlier | None = None,
) -> Job:
    """Read and check all input, cheapest first. Nothing is trained, and nothing is written to the run's folder."""
    folder.check(settings.config)
    check_output(folder.path / "dataset", settings.format, settings.tokenizer)
    if (settings.min_share or settings.max_share) and not find_method(settings.method).KEEPS_SHARE_LIMITS:
        raise QuadmixError(
            f"--method {settings.method} cannot keep to --min-share or --max-share. Use --method guided."
        )
    scale = scale_for(settings, device)
    target = load_target(settings, scale)
    carried = (earlier.targets, earlier.folder.path) if earlier else ((), None)
    protected = protect(vars(settings) | {"num_samples_per_task": target.cap}, settings.tokenizer, *carried)
    avoid = protected.avoid if settings.decontaminate else []
    index = index_corpus(corpus, executor, tokenizer=settings.tokenizer, avoid=avoid)
    if earlier:
        if earlier.description["corpus_key"] != corpus_key(index):
            raise QuadmixError(
                f"The corpus has changed since the proxies in {earlier.folder.path} were trained. Start a new run."
            )
        target = earlier.without_seen(target, settings)
    totals = int(index.domain_documents.sum()), int(index.domain_tokens.sum())
    plan = make_plan(settings, scale, *totals, load_tokenizer(settings.tokenizer).vocab_size)
    supply = index.domain_tokens / plan.tokens
    limits = ShareLimits.parse(settings.min_share, settings.max_share, index.domains, supply * settings.max_repeats)
    space = Space(index.domains, index.criteria, supply, limits, float(settings.max_repeats))
    # Saved with the sizes that the device chose, so that `rescore` finds the same proxies on any machine.
    sizes = {"proxy": plan.search_proxy.preset, "proxy_tokens": plan.search_proxy.tokens, "proxies": plan.proxies}
    settings = replace(settings, tokens=plan.tokens, **sizes)  # type: ignore[arg-type]
    return Job(Lab(settings, plan, space, target, index, folder, executor, device), protected, earlier)


def dry_run(job: Job) -> dict[str, Any]:
    return _describe(job) | {"estimate": estimate_cost(job.lab)}


def conduct(job: Job, saved: SavedCommand) -> dict[str, Any]:
    """Search, hold the verdict, and write the dataset and the report. Finished work in the folder is reused."""
    lab, protected, earlier = job
    folder, plan, settings = lab.folder, lab.plan, lab.settings
    before = earlier.result if earlier else None
    corpus = {"corpus": lab.index.spec.to_json(), "corpus_key": corpus_key(lab.index)}
    with folder.claim(corpus | {"settings": saved_values(settings)}):
        folder.write_config(saved.yaml, settings.config)
        log.info(
            "Choosing %s of %s tokens, with %d %s proxies of %s tokens each on %s.",
            *map(format_size, (plan.tokens, lab.index.domain_tokens.sum())),
            *(plan.proxies, plan.search_proxy.preset, format_size(plan.search_proxy.tokens), lab.device),
        )
        if earlier:
            folder.adopt_proxies(earlier.folder)
        protected.keep_in(folder.path)
        held_out = folder.write_editable(HELD_OUT, lab.target.clean_ids)
        contenders, search = lab.search(before["search"] if before else None)
        chosen, verdict = lab.verdict(contenders)
        verdict["summary"] += _divergence_note(search["diverged"], verdict["diverged"])

        options: dict[str, Any] = {"tokens": plan.tokens, "format": settings.format, "seed": settings.seed}
        options["decontaminated"], chosen = settings.decontaminate, replace(chosen, targets=protected.records)
        written = write_dataset(lab.index, chosen, folder.path / "dataset", lab.executor, **options)
        recipe = folder.write_editable(RECIPE, Recipe.from_json(written["recipe"]).to_json())
        paths = {"dataset": written["path"], "recipe": recipe, "report": folder.path / PAGE, "held_out_ids": held_out}
        result = paths | {"documents": written["documents"], "tokens": written["tokens"]}
        result |= {"verdict": verdict, "domains": _with_shares(written["domains"]), "search": search}
        result |= _describe(job)
        origin = {"commands": saved.lines, "rescored_from": before["val_set"]["name"] if before else None}
        evidence = folder.write(EVIDENCE, origin | gather_evidence(lab, chosen, verdict, written))
        with folder.writing(PAGE) as page:
            write_page(page, orjson.loads(to_json(result)), evidence)  # as `report` will read it
        return folder.write(RESULT, result)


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


def _describe(job: Job) -> dict[str, Any]:
    lab = job.lab
    checked = [record.name for record in job.protected.records if lab.settings.decontaminate]
    index, plan, target = lab.index, lab.plan, lab.target
    proxies = {name: getattr(plan, name).preset for name in ("search_proxy", "verdict_proxy")}
    return {
        "plan": proxies
        | {
            "method": lab.settings.method,
            "device": lab.device,
            "tokens": plan.tokens,
            "proxies": plan.proxies,
            "proxy_tokens": plan.search_proxy.tokens,
            "pool_share": plan.search_window[1],
            "verdict_seeds": len(plan.verdict_windows),
        },
        "corpus": {
            "documents": int(index.domain_documents.sum()),
            "tokens": int(index.domain_tokens.sum()),
            "contaminated_documents": index.contaminated_documents,
            "missing_scores": dict(zip(index.criteria, index.missing_scores.tolist(), strict=True)),
            "skipped_shards": index.spec.skipped_shards,
        },
        "decontamination": {"checked": bool(checked), "targets": checked},
        "val_set": {
            "name": target.search.metadata["name"],
            "strategy": next(iter(target.strategies)),
            "objective": target.objective.mean,
            "items_per_task": target.cap,
            "search_documents": len(target.search),
            "held_out_documents": len(target.held_out),
            "categories": dict(zip(target.search.tasks, target.search.categories, strict=True)),
        },
    }
