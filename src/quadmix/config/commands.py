"""Each command's configuration: the groups of options that it takes, and those that are its own."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Protocol, runtime_checkable

from msgspec import Meta

from quadmix.base.sizes import parse_size
from quadmix.config import defaults, options
from quadmix.config.model import Command, Location, Locations, Options, Strings, Table, Tables, option
from quadmix.config.options import Count


@runtime_checkable
class SupportsJson(Protocol):
    def to_json(self) -> dict[str, Any]: ...


# Files, or from Python also recipes and shares as they are; a mapping or NAME=FILE gives them names.
Recipes = Location | Sequence[Location | Mapping[str, Any]] | Mapping[str, Any] | SupportsJson


class DryRun(Options):
    dry_run: bool = option(False, "Print the plan, its time and its disk; train nothing.")


class OwnArms(Options, topic="Verdict"):
    compare: Recipes | None = option(None, "A recipe or shares of your own, for the verdict to compare.", "[NAME=]FILE")


class DemoOutput(Options, kw_only=False):
    output: Location = option("quadmix-demo", "The folder to write.", "FOLDER", short="-o")


class DemoConfig(Command, options.Workers, options.Seed, options.Tokenizer, DemoOutput):
    """The whole job in a minute or two, on Python's own library.

    Only the tokenizer is downloaded.
    """


class InspectConfig(Command, options.Cluster, options.CorpusOptions):
    """Show a corpus's columns, domains, tokens and scores, and the flags to use.

    With no domain, score or preset given, they are guessed. A remote corpus is sampled, unless --max-shards is given.
    """


class AnnotateConfig(
    Command,
    options.Cluster,
    options.Device,
    options.Targets,
    options.OutputFolder,
    options.CorpusFiles,
    topic="Annotation",
):
    """Add a domain and quality scores to a corpus.

    With a --val-set, two of the scores are the similarity to that set and the value for it. Run it again to resume.
    """

    domains: Annotated[int, Meta(ge=0, le=256)] | None = option(
        None,
        f"Clusters to find as domains; 0 for none. Default: {defaults.DOMAINS}, or none with --domain or sources.",
        "N",
    )
    like: Location | None = option(
        None, "Give the same domains and scores as this annotated corpus has, so that its recipes apply.", "FOLDER"
    )
    refit: bool = option(False, "Fit the clusters and target scores afresh, though the output folder has some.")
    domain_model: str | None = option(None, "Take domains from a model, or give nvidia.", "[COL=]KIND:MODEL")
    statistics: bool = option(True, "Add the built-in text statistics.")
    scorer: Strings | None = option(
        None,
        "Add a model's score. KIND is classifier, fasttext or askllm. Or give fineweb-edu or dclm.",
        "[COL=]KIND:MODEL[#LABEL]",
    )
    model_tokens: Annotated[int, Meta(ge=8)] = option(512, "The most tokens that a transformer reads.", "N")
    trust_remote_code: bool = option(False, "Run code that comes with a model.")
    prefix: str = option("", "Put this before the name of each new column.", "TEXT")


class RunConfig(
    Command,
    DryRun,
    OwnArms,
    options.Cluster,
    options.Device,
    options.VerdictOptions,
    options.ProxyOptions,
    options.SearchOptions,
    options.TargetOptions,
    options.OutputOptions,
    options.CorpusOptions,
):
    """Find a recipe, check it against baselines and write the dataset.

    Run it again to resume.
    """

    DEFAULTS_FROM: ClassVar = {"val_set": "core", "tokens": "5% of the corpus"}

    def __post_init__(self) -> None:
        object.__setattr__(self, "val_set", self.val_set or "core")
        super().__post_init__()


class CompareOutput(Options, kw_only=False):
    output: Location = option("quadmix-compare", "The folder to write.", "FOLDER", short="-o")


class CompareConfig(
    Command,
    DryRun,
    options.Cluster,
    options.Device,
    options.VerdictOptions,
    options.ProxyOptions,
    options.QuickOption,
    options.ScoredTarget,
    options.Decontaminate,
    CompareOutput,
    options.CorpusOptions,
):
    """Compare recipes or shares with each other and with random data, with seeds and intervals.

    There is no search, and no dataset is written. Columns and tokenizer are the recipes'. Run it again to resume.
    """

    recipe: Recipes = option("", "A recipe or shares, as sample takes them.", "[NAME=]FILE", required=True)
    tokens: options.Size | None = option(None, "The size of the datasets to compare.", "N", parse=parse_size)
    format: str = option("parquet", "The files that --trainer is given.", "NAME", choices=options.FORMATS)

    DEFAULTS_FROM: ClassVar = dict.fromkeys(("tokenizer", "dedup"), "the recipes'")
    DEFAULTS_FROM |= {"val_set": "core", "tokens": "the smallest that sample would write for one of them"}


class RunArgument(Options, kw_only=False):
    run: Location = option("", "A finished run's folder.", "RUN", argument=True, required=True, is_path=options.exists)


class RescoreConfig(
    Command,
    OwnArms,
    options.Cluster,
    options.Device,
    options.VerdictOptions,
    options.BaseData,
    options.Trainer,
    options.TargetOptions,
    options.Decontaminate,
    options.OutputFolder,
    RunArgument,
):
    """Choose a recipe for a new target or objective from a run's saved proxies.

    Only the verdict trains new ones. Options that are not given keep the run's values.
    """

    DEFAULTS_FROM: ClassVar = dict.fromkeys(("val_set", "objective", "block_size", "decontaminate"), "the run's")


class ReportConfig(Command, RunArgument):
    """Write RUN/report.html again and print its short version.

    The corpus is not needed.
    """


class SampleConfig(Command, options.Cluster, options.Targets, options.OutputOptions, options.CorpusOptions):
    """Apply a recipe to a corpus, and write the dataset.

    Columns and tokenizer are the recipe's. Documents that overlap its targets, or a --val-set, are left out.
    With shares, --quality takes each domain's best, and --tokens defaults to the most that repeats nothing.
    """

    recipe: Location | Mapping[str, Any] | SupportsJson = option(
        "", "A recipe.json, a file of shares, the output of fit, or an optimal_parameters.json.", "FILE", required=True
    )
    other_domains: str | None = option(
        None, "What the domains get that the recipe does not name.", "RULE", choices=("drop", "random")
    )

    DEFAULTS_FROM: ClassVar = dict.fromkeys(("tokens", "max_repeats", "tokenizer", "dedup"), "the recipe's")


class SetsArgument(Options, kw_only=False):
    sets: Tables = option("core", "core, openhermes, a path or a Hub URL. Several are joined.", "SET", argument=True)


class ValsetConfig(Command, options.Seed, options.Tokenizer, options.TargetScoring, options.TargetSource, SetsArgument):
    pass


class Part(Options, topic="Target"):
    part: str = option("all", "The part of the set to use.", "PART", choices=("all", "search", "held-out"))
    held_out_of: Location | None = option(
        None, "Use the items that this run held out of its targets.", "RUN", is_path=options.exists
    )


class BuildValsetConfig(ValsetConfig, Part):
    """Build a validation set and write it to a file."""

    output_dir: Location = option("valsets", "The folder to write.", "FOLDER", short="-o")
    format: Strings = option("valset", "The set's files.", "NAME", choices=("valset", "pt", "parquet", "bundle"))
    input: Location | None = option(None, "A local file of conversations, as a source of openhermes.", "FILE")


class ValsetInfoConfig(ValsetConfig):
    """Show a set's counts, examples with the scored span marked, and faults."""

    examples: Count = option(1, "Items to show for each task.", "N")


class ModelsArgument(Options, kw_only=False):
    models: Locations = option(
        (), "Folders or Hub models. Later ones are compared with the first.", "MODEL", argument=True, required=True
    )


class ModelOptions(Part, options.Device, options.Tokenizer, options.Targets, ModelsArgument, topic="Target"):
    task: Strings | None = option(None, "Use only this task.", "NAME")
    dtype: str = option("float32", "bfloat16 halves a model's memory.", "TYPE", choices=("float32", "bfloat16"))


class ScoreConfig(Command, options.Seed, options.TargetScoring, ModelOptions, topic="Output"):
    """Measure models' loss on a validation set, per task and category."""

    per_document: Location | None = option(None, "Write each item's loss here.", "CSV")

    DEFAULTS_FROM: ClassVar = {"val_set": "core", "tokenizer": "the model's own, which wins where it has one"}


class EvalConfig(Command, options.Cluster, options.Seed, options.TargetCap, ModelOptions, topic="Target"):
    """Measure models' accuracy: the CORE score, or on your own questions.

    Run it again to resume.
    """

    DEFAULTS_FROM: ClassVar = ScoreConfig.DEFAULTS_FROM | {"num_samples_per_task": "all"}


class RunTables(Options, kw_only=False):
    mixtures: Table | None = option(None, "A run id and each domain's share, for each run.", "CSV")
    losses: Table | None = option(None, "A run id and each loss, if they do not follow the shares.", "CSV")


class FitConfig(Command, options.Seed, options.Budget, options.Weights, RunTables):
    """Find the best mixture from runs trained elsewhere (RegMix's or Olmix's tables).

    With --propose, also choose the mixtures to train next. That needs no runs, if --domain-tokens names the domains.
    """

    output: Location | None = option(None, "A folder for the result and the predictions.", "FOLDER", short="-o")
    predict: Table | None = option(None, "Mixtures whose losses to predict.", "CSV")
    domain_tokens: Table | Mapping[str, Any] | None = option(
        None, "Each domain's tokens, to cap its repeats: a table, JSON or YAML, or inspect's --json.", "FILE"
    )
    propose: Annotated[int, Meta(ge=1, le=4096)] | None = option(None, "Choose this many mixtures to train next.", "N")

    DEFAULTS_FROM: ClassVar = {"tokens": "all the domains' tokens"}


class DoctorConfig(Command, options.Device, options.Tokenizer):
    """Check this machine's device, driver, tokenizer and cache, and print its speed.

    A few steps of training and some scores are compared with plain PyTorch on the CPU.
    """


# By its name on the command line: the command's function in `quadmix`, and its configuration.
COMMANDS: dict[str, tuple[str, type[Command]]] = {
    "demo": ("demo", DemoConfig),
    "inspect": ("inspect", InspectConfig),
    "annotate": ("annotate", AnnotateConfig),
    "run": ("run", RunConfig),
    "compare": ("compare", CompareConfig),
    "rescore": ("rescore", RescoreConfig),
    "report": ("report", ReportConfig),
    "sample": ("sample", SampleConfig),
    "valset build": ("build_valset", BuildValsetConfig),
    "valset info": ("valset_info", ValsetInfoConfig),
    "score": ("score", ScoreConfig),
    "eval": ("eval", EvalConfig),
    "fit": ("fit", FitConfig),
    "doctor": ("doctor", DoctorConfig),
}
