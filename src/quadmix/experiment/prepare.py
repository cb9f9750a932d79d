"""The first stage: read and check all input, and plan the run. Its cost is the corpus's index, which is cached."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from quadmix.base.progress import log
from quadmix.base.sizes import format_size
from quadmix.config.commands import RunConfig
from quadmix.config.saving import SavedCommand, saved_values
from quadmix.corpus.index import CorpusIndex
from quadmix.corpus.spec import CorpusSpec
from quadmix.dataset.targets import Protected, protect
from quadmix.dataset.write import check_output
from quadmix.errors import QuadmixError
from quadmix.execution import Executor
from quadmix.experiment.base import Base, plan_base
from quadmix.experiment.branches import Branches
from quadmix.experiment.earlier import EarlierRun
from quadmix.experiment.engine import check_same_trainer, warn_of_other_trainer
from quadmix.experiment.folder import HELD_OUT, RunFolder
from quadmix.experiment.given import GivenArm, check_given, match_given, own_budget, protect_given, read_given
from quadmix.experiment.plan import RunPlan, make_plan, scale_for
from quadmix.experiment.reading import index_for_run
from quadmix.experiment.seen import without_scored
from quadmix.experiment.target import Target, load_target
from quadmix.experiment.trials import Engine, TrialRunner
from quadmix.io.hub import commits_of
from quadmix.io.storage import fingerprint
from quadmix.search.limits import ShareLimits
from quadmix.search.problem import find_method
from quadmix.search.space import Space
from quadmix.search.verdict import check_held_out
from quadmix.tokenizer import load_tokenizer


@dataclass(frozen=True)
class PreparedRun:
    config: RunConfig
    plan: RunPlan
    space: Space
    target: Target
    protected: Protected
    runner: TrialRunner
    earlier: EarlierRun | None  # for `rescore`: its proxies stand in for a new search
    given: dict[str, GivenArm]  # the user's own arms
    base: Base | None  # the pretrained model that the proxies continue


def prepare(
    corpus: CorpusSpec,
    config: RunConfig,
    folder: RunFolder,
    executor: Executor,
    engine: Engine,
    earlier: EarlierRun | None = None,
    compared: dict[str, GivenArm] | None = None,
) -> PreparedRun:
    """The cheapest checks come first. Nothing is trained, and nothing is written to the run's folder.

    With recipes to be `compared`, there is no search.
    """
    check_given(given := compared or read_given(config.compare), corpus)
    config = replace(config, compare={name: arm.source for name, arm in given.items() if not compared} or None)
    folder.check(config.config)
    warn_of_other_trainer(engine, folder)
    check_output(folder.path / "dataset", config.format, config.tokenizer)
    limited = config.min_share or config.max_share or config.max_regression is not None
    if limited and not find_method(config.method).KEEPS_SHARE_LIMITS:
        raise QuadmixError(
            f"--method {config.method} cannot keep to --min-share, --max-share or --max-regression. "
            "Use --method guided."
        )
    base = None
    if isinstance(engine.backend, Branches):
        base = plan_base(config, engine.backend, engine.device, earlier.result["base"] if earlier else None)
    scale = base.scale if base else scale_for(config, engine.trains_on)
    if earlier:
        check_same_trainer(engine, earlier.description.get("trainer"))
    config = earlier.with_its_spans(config) if earlier else config
    target = load_target(config, scale)
    carried, kept_in = (earlier.targets, earlier.folder.path) if earlier else ((), None)
    protected = protect(config, config.tokenizer, carried, kept_in, corpus, target.cap)
    target = without_scored(target, corpus, protected.records, config)
    protected = protected if compared else protect_given(protected, given, config, target.cap)
    avoid = protected.avoid if config.decontaminate else []
    index = index_for_run(corpus, config, scale, executor, avoid)
    if earlier:
        if earlier.description["corpus_key"] != _corpus_key(index):
            raise QuadmixError(
                f"The corpus has changed since the proxies in {earlier.folder.path} were trained. Start a new run."
            )
        target = earlier.without_seen(target, config)
    totals = int(index.domain_documents.sum()), int(index.domain_tokens.sum())
    if compared and config.tokens is None and not index.estimated:
        config = replace(config, tokens=own_budget(given, index))
    plan = make_plan(config, scale, *totals, load_tokenizer(config.tokenizer).vocab_size, searches=not compared)
    plan = plan.with_proxy(base.proxy) if base else plan
    given = given if index.estimated else match_given(given, index, plan.tokens)
    supply = index.domain_tokens / plan.tokens
    shares = (None, None) if index.estimated else (config.min_share, config.max_share)  # an estimate may lack a domain
    limits = ShareLimits.parse(*shares, index.domains, supply * config.max_repeats)
    space = Space(index.domains, index.criteria, supply, limits, float(config.max_repeats))
    check_held_out(target.held_out, target.objective.document_weights(target.held_out))
    # Saved with the sizes that the device chose, so that `rescore` finds the same proxies on any machine.
    sizes = {
        "proxy": None if base else plan.search_proxy.preset,
        "proxy_tokens": plan.search_proxy.tokens,
        "proxies": plan.proxies or None,
    }
    config = replace(config, tokens=plan.tokens, **sizes)  # type: ignore[arg-type]
    runner = TrialRunner(index, plan.tokens, config.seed, folder, executor, engine)
    return PreparedRun(config, plan, space, target, protected, runner, earlier, given, base)


@contextmanager
def open_folder(run: PreparedRun, saved: SavedCommand) -> Iterator[None]:
    """Lock the run's folder for the later stages, and write into it what is known before any training."""
    folder, index, plan, engine = run.runner.folder, run.runner.index, run.plan, run.runner.engine
    corpus = {"corpus": index.spec.to_json(), "corpus_key": _corpus_key(index)}
    corpus |= {"commits": commits} if (commits := commits_of(index.spec.shards)) else {}
    trainer = {"trainer": engine.trainer} if engine.trainer else {}
    with folder.claim(corpus | trainer | {"settings": saved_values(run.config)}):
        folder.write_config(saved.yaml, run.config.config)
        proxy, count = (plan.search_proxy, f"{plan.proxies} ") if plan.proxies else (plan.verdict_proxy, "")
        log.info(
            "%s %s of %s tokens, with %s%s proxies of %s tokens each on %s.",
            "Choosing" if plan.proxies else "Comparing selections of",
            *map(format_size, (plan.tokens, index.domain_tokens.sum())),
            *(count, proxy.preset, format_size(proxy.tokens), engine.trains_on),
        )
        if run.earlier:
            folder.adopt_proxies(run.earlier.folder)
        run.protected.keep_in(folder.path)
        folder.write_editable(HELD_OUT, run.target.clean_ids)
        yield


def _corpus_key(index: CorpusIndex) -> str:
    """Changes with the shards' sizes and first texts, but not when they are merely copied or touched."""
    return fingerprint([(str(part.identity), part.shard.size, part.stop) for part in index.parts if part.last])
