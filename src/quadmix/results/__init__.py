"""What each command returns: the JSON object that `--json` prints, whose keys are also typed attributes.

`result.verdict.summary` and `result["verdict"]["summary"]` are the same. A notebook shows what the terminal would.
"""

from typing import TYPE_CHECKING, Any, get_args, get_origin


class Record(dict[str, Any]):
    if not TYPE_CHECKING:  # so that a type checker knows only the declared fields

        def __getattr__(self, name: str) -> Any:
            if name not in self:
                raise AttributeError(f"This {type(self).__name__} has no {name!r}. It has {', '.join(self)}.")
            declared = (vars(kind).get("__annotations__", {}).get(name) for kind in type(self).__mro__)
            return _typed(next(filter(None, declared), None), self[name])

    def __dir__(self) -> list[str]:
        return [*self, *super().__dir__()]


def _typed(kind: Any, value: Any) -> Any:
    if get_origin(kind) is dict:
        return {key: _typed(get_args(kind)[1], entry) for key, entry in value.items()}
    if get_origin(kind) is list:
        return [_typed(get_args(kind)[0], entry) for entry in value]
    return kind(value) if isinstance(kind, type) and issubclass(kind, Record) and value is not None else value


class Result(Record):
    def _repr_html_(self) -> str:
        from quadmix.results.display import to_html

        return to_html(self)


class Gain(Record):
    """In nats, with its 95% interval."""

    gain: float
    low: float
    high: float


class Arm(Gain):
    """The gain is the recommendation's over this arm, so the recommendation itself has none."""

    loss: float
    seeds: list[float]
    tasks: dict[str, float]
    categories: dict[str, float]
    proxies: list[str]
    stopped: bool  # early, so it has fewer seeds


class Selected(Record):
    role: str  # searched, given, baseline or untrained
    source: str | None
    shares: dict[str, float] | None
    same_as: str | None
    over_max_regression: bool  # only a search's baselines have it


class RungResult(Record):
    proxy: str
    tokens: int
    parameters: int  # without the embeddings
    compute: float  # as a multiple of the first rung's
    seeds: int
    unseen_share: float
    diverged: dict[str, int]
    arms: dict[str, Arm]
    comparisons: dict[str, Gain]


class Multiple(Record):
    """Of an arm's tokens, with its 95% interval. Each is None outside what was measured."""

    value: float | None
    low: float | None
    high: float | None
    text: str


class TokenMultiple(Record):
    measured: list[dict[str, Any]]
    arms: dict[str, Multiple]


class Verdict(Record):
    """Of the largest rung, but for `selections`, `rungs` and `trend`."""

    summary: str
    beats_baselines: bool
    chosen: str
    against: str
    comparisons: dict[str, Gain]  # the chosen arm's gain over each other
    arms: dict[str, Arm]
    documents: int
    unseen_share: float
    diverged: dict[str, int]
    covers_items: bool  # False where a trainer reports only each task's mean
    effects: dict[str, Any]  # each arm against random, on general text and on wrong options
    tied: list[str]
    pairs: dict[str, dict[str, Gain]]
    selections: dict[str, Selected]
    rungs: list[RungResult]
    trend: str | None
    token_multiple: TokenMultiple  # or None


class Decontamination(Record):
    checked: bool
    targets: list[str]


class Duplicates(Record):
    mode: str
    left_out: int


class DuplicateRates(Duplicates):
    """Shares of the documents: exact copies, and near copies beyond those."""

    exact: float
    near: float
    near_is_estimated: bool
    domains: dict[str, dict[str, float]]


class DomainCounts(Record):
    documents_before: int
    tokens_before: int
    documents_after: int
    tokens_after: int


class DomainShares(DomainCounts):
    share_before: float
    share_after: float


class RunResult(Result):
    """A dry run has the first five fields only, and a finished run has all but `estimate`."""

    estimate: dict[str, Any]
    plan: dict[str, Any]
    corpus: dict[str, Any]
    val_set: dict[str, Any]
    decontamination: Decontamination
    dataset: str
    recipe: str
    report: str
    held_out_ids: str
    documents: int
    tokens: int
    verdict: Verdict
    domains: dict[str, DomainShares]
    search: dict[str, Any]
    base: dict[str, Any]  # only with --base, and then in a dry run too
    duplicates: DuplicateRates
    quadmix_run: int


class CompareResult(RunResult):
    """It has no dataset, recipe, documents, tokens, domains or search."""


class DemoResult(RunResult):
    pass


class Manifest(Result):
    path: str
    version: int
    quadmix: str
    key: str
    seed: int
    documents: int
    empty: int
    skipped_shards: list[dict[str, str]]
    inputs: list[Any]
    files: list[dict[str, Any]]


class SampleResult(Manifest):
    format: str
    tokenizer: str
    end_of_text: int  # in formats of tokens
    max_ranks: int  # for nanochat
    by_domain: bool
    blend: dict[str, Any]  # by domain only
    budget: int | None
    tokens: int
    domains: dict[str, DomainCounts]
    missing_scores: dict[str, int]
    decontamination: Decontamination
    contaminated: int
    duplicates: Duplicates
    recipe: dict[str, Any]


class AnnotateResult(Manifest):
    kind: str
    annotators: list[dict[str, Any]]
    options: dict[str, Any]  # those that `like` repeats
    clusters: dict[str, str]  # the fingerprint of each column of clusters
    targets: list[dict[str, Any]]  # the sets that similarity was measured to, as a recipe records them
    text: str
    domain: str | None
    quality: list[str]
    run_options: dict[str, Any]  # the keywords for `run`
    flags: str
    text_bytes: int
    domains: dict[str, int]


class InspectResult(Result):
    shards: int
    skipped_shards: list[dict[str, str]]
    documents: int
    empty_documents: int
    tokens: int
    tokenizer: str
    columns: list[dict[str, Any]]
    domains: dict[str, dict[str, Any]]
    scores: dict[str, dict[str, Any]]
    duplicates: DuplicateRates
    flags: str
    guessed: bool


class ItemCounts(Record):
    documents: int
    held_out: int
    tokens: int
    scored_tokens: int
    scored_share: float


class TaskCounts(ItemCounts):
    category: str
    available: int | None  # before the cap


class ValsetResult(Result, ItemCounts):
    path: str
    name: str
    source: str
    tokenizer: str
    strategy: str
    block_size: int
    dropped: int
    cut: int
    tasks: dict[str, TaskCounts]
    categories: dict[str, ItemCounts]
    faults: list[dict[str, Any]]
    examples: list[dict[str, str]]  # from `valset_info`
    files: dict[str, str]  # from `build_valset`
    card: str | None


class Loss(Record):
    loss: float | None  # none between different tokenizers
    standard_error: float | None
    bits_per_byte: float
    bits_per_byte_standard_error: float | None
    documents: int


class Losses(Loss):
    """A model's, with `val_loss` in place of `loss`; or its difference from the `baseline` model."""

    model: str
    baseline: str
    tokenizer: str
    val_loss: float
    scored_tokens: int
    tasks: dict[str, Loss]
    categories: dict[str, Loss]


class ScoreResult(Result, Losses):
    val_set: str
    strategy: str
    block_size: int
    part: str
    faults: list[dict[str, Any]]
    per_document: str | None
    models: list[Losses]
    differences: list[Losses]


class Accuracy(Record):
    questions: int
    accuracy: float
    accuracy_standard_error: float | None
    centered: float
    centered_standard_error: float | None
    margin: float | None  # none for completions
    margin_standard_error: float | None
    share: float
    share_standard_error: float | None


class Accuracies(Accuracy):
    """A model's means over tasks, or its difference from the `baseline` model."""

    model: str
    baseline: str
    core: float
    standard_error: float | None
    tasks: dict[str, Accuracy]


class EvalResult(Result, Accuracies):
    part: str
    models: list[Accuracies]
    differences: list[Accuracies]


class FitResult(Result):
    """With no runs yet, it has no `losses`, `objective`, `best_run` or `nearest_run`."""

    runs: int
    mixture: dict[str, float]
    domains: dict[str, dict[str, float]]
    losses: dict[str, dict[str, Any]]
    objective: dict[str, Any]
    best_run: dict[str, Any]
    nearest_run: dict[str, Any]
    supply: dict[str, float]  # with `domain_tokens`
    max_repeats: int  # likewise
    proposals: dict[str, dict[str, float]]  # with `propose`
    notes: list[str]
    files: dict[str, str]  # with `output`


class DoctorResult(Result):
    checks: dict[str, str]  # what each one found
    device: str
    at_once: int  # proxies
    gaps: dict[str, float]  # the largest difference from the CPU in training and in scoring, in nats
    proxy: str  # the preset that was timed
    precision: str
    speedups: dict[str, bool]  # on a GPU: whether `graphs` and `compiled` passed their check
    training_rate: float  # tokens a second, of one proxy
    scoring_rate: float
