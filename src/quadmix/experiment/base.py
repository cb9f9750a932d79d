"""`--base`, before any training: pin the model, take its tokenizer, check that it fits, and size the run for it.

It reads the model's config and tokenizer only. The stages that train are in `base_stages`.
"""

from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from quadmix.base.names import as_list
from quadmix.base.progress import log
from quadmix.config import defaults
from quadmix.config.commands import RunConfig
from quadmix.config.model import flag
from quadmix.config.presets import Shape, Training
from quadmix.errors import QuadmixError
from quadmix.execution import Executor
from quadmix.experiment.branches import Branches
from quadmix.experiment.folder import DESCRIPTION, RunFolder
from quadmix.experiment.plan import Scale
from quadmix.experiment.target import thin_items
from quadmix.proxy.backend import ProxySpec
from quadmix.proxy.pretrained_files import PinnedModel, pin_model
from quadmix.tokenizer import load_tokenizer
from quadmix.valset.load import load_valset
from quadmix.valset.valset import ValSet

if TYPE_CHECKING:
    from quadmix.proxy.pretrained import Footprint

Config = TypeVar("Config")
UNTOUCHED = "base"  # the arm's name
_NEGATIVES = 2048


class _Sizes(NamedTuple):
    scale: Scale
    batch_tokens: int  # at least
    trained_share: float  # of the layers, from the top


def _scale(tokens: int, proxies: int, seeds: int, scored: int, read: int, context: int, **more: Any) -> Scale:
    """The preset only stands in until `Base.proxy` replaces it."""
    counts = {"guided": proxies, "paper": 3 * proxies}
    return Scale("tiny", tokens, counts, seeds, scored, context=context, read_tokens=read, **more)


_SIZES = {
    ("cpu", True): _Sizes(_scale(12_288, 12, 4, 8_000, 9_000, 128, multiples=()), 512, 0.5),
    ("cpu", False): _Sizes(_scale(131_072, 24, 5, 32_000, 64_000, 256), 2048, 0.5),
    ("cuda", True): _Sizes(_scale(2_000_000, 16, 5, 100_000, 500_000, 1024), 16_384, 1.0),
    ("cuda", False): _Sizes(_scale(50_000_000, 48, 5, 500_000, 4_000_000, 2048), 65_536, 1.0),
}


@dataclass(frozen=True, kw_only=True)
class _BaseShape(Shape):
    """A model of any architecture, so its parameters are counted and not derived."""

    in_layers: int
    in_all: int

    @property
    def body_parameters(self) -> int:
        return self.in_layers

    @property
    def parameters(self) -> int:
        return self.in_all


@dataclass(frozen=True)
class Base:
    branches: Branches
    scale: Scale
    proxy: ProxySpec  # its rate is 0 until `learning_rate` is known
    learning_rate: float | None  # the user's or an earlier run's; None asks for the probe
    probe: dict[str, Any] | None  # an earlier run's
    data: ValSet | None  # for forgetting
    forgetting: dict[str, Any] | None = None

    def describe(self) -> dict[str, Any]:
        """`base` in the result."""
        model, sizes = self.branches.model, self.branches.footprint
        counts = {
            name: getattr(sizes, name) for name in ("parameters", "trained_parameters", "layers", "trained_layers")
        }
        found = {"learning_rate": self.learning_rate, "probe": self.probe, "forgetting": self.forgetting}
        return {"model": model.name, "version": model.version} | counts | found


def with_base(config: Config) -> Config:
    """A command's options, with --base pinned and its tokenizer as --tokenizer. A resumed run keeps its commit."""
    options: Any = config
    conflicts = ("proxy", "verdict_proxy", "trainer") if options.base else ("base_data", "learning_rate")
    if wrong := [name for name in conflicts if getattr(options, name, None)]:
        raise QuadmixError(
            f"{flag(wrong[0])} does not go with --base, since every proxy is then a branch of the base. Leave it out."
            if options.base
            else f"{flag(wrong[0])} is for proxies that continue a model. Give that model to --base."
        )
    if not options.base:
        return config
    from quadmix.evaluate.models import describe_model

    reference = str(options.base)
    with suppress(QuadmixError):  # there is no run yet
        saved = RunFolder(Path(options.output)).read(DESCRIPTION)["settings"].get("base") or ""
        reference = saved if saved.startswith(f"{reference}@") else reference
    stated = options.tokenizer if "tokenizer" in options.given or options.tokenizer != defaults.TOKENIZER else None
    model = pin_model(reference)
    own = describe_model(str(model.description()), stated, warn=False).tokenizer
    if stated and not _same_tokenizer(stated, own):
        raise QuadmixError(f"{model.name} was not trained with the tokenizer {stated}. Leave --tokenizer out.")
    # Recipes and datasets record the tokenizer, and a name on the Hub also holds on another machine.
    tokenizer = stated or (model.name if model.on_hub and _same_tokenizer(model.name, own) else own)
    changes = {"base": model.reference, "tokenizer": tokenizer}
    settled = copy(config)
    for name, value in (changes | {"given": options.given | changes.keys()}).items():
        object.__setattr__(settled, name, value)
    return settled


def _same_tokenizer(one: str, other: str) -> bool:
    first, second = load_tokenizer(one), load_tokenizer(other)
    return first.path.samefile(second.path) or first.fingerprint == second.fingerprint


def open_branches(config: RunConfig, executor: Executor, device: str) -> Branches:
    """A worker measures the model against its own memory. Fewer proxies then run at once if need be."""
    from quadmix.evaluate.models import describe_model

    model, sizes = pin_model(str(config.base)), _SIZES[device, config.quick]
    start = describe_model(str(model.description()), config.tokenizer, warn=False).start
    measure = partial(_measure, sizes, len(start), device)
    (footprint,) = executor.map_models(measure, [model], device)
    if footprint.vocabulary < load_tokenizer(config.tokenizer).vocab_size:
        raise QuadmixError(
            f"{model.name} has {footprint.vocabulary:,} tokens, fewer than the tokenizer {config.tokenizer}. "
            "Put the tokenizer.json that it was trained with in its folder."
        )
    needed, fitting = footprint.needed_bytes, footprint.device_bytes // footprint.needed_bytes
    if not fitting:
        raise QuadmixError(
            f"A proxy of {model.name} needs about {needed / 1e9:,.1f} GB, but the {device.upper()} has "
            f"{footprint.device_bytes / 1e9:,.1f} GB. Give --base a smaller model with the same tokenizer, or train "
            "the proxies with --trainer."
        )
    machines = max(1, executor.slots(device) // footprint.cores) if config.ray else 1
    if device == "cpu" and fitting * machines < executor.slots(device):
        log.info("A proxy needs about %.1f GB, so %d run at once.", needed / 1e9, fitting * machines)
        executor.limit_models(fitting * machines)
    return Branches(model, start, sizes.trained_share, footprint)


def _measure(sizes: _Sizes, start_tokens: int, device: str, model: PinnedModel) -> "Footprint":
    from quadmix.proxy.pretrained import measure_footprint

    assert sizes.scale.context
    folder = model.description()
    return measure_footprint(model.name, folder, sizes.trained_share, sizes.scale.context, start_tokens, device)


def plan_base(config: RunConfig, branches: Branches, device: str, earlier: dict[str, Any] | None) -> Base:
    """`earlier` is `base` in the result of the run that is rescored."""
    sizes, model = _SIZES[device, config.quick], branches.footprint
    if earlier and (earlier["version"], earlier["trained_layers"]) != (branches.model.version, model.trained_layers):
        raise QuadmixError(
            f"{branches.model.name} has changed since that run, or the device is of another kind. Start a new run."
        )
    counts: dict[str, Any] = {"in_layers": model.layer_parameters, "in_all": model.parameters}
    shape = _BaseShape(model.layers, model.width, 0, 0, model.context, model.vocabulary, **counts)
    negatives = None if config.softmax == "exact" else _NEGATIVES
    proxy = ProxySpec(branches.model.name, shape, Training(0.0, sizes.batch_tokens, negatives, warm_up=0.1), 0)
    scale = replace(sizes.scale, context=model.context)
    rate, probe = (earlier["learning_rate"], earlier["probe"]) if earlier else (config.learning_rate, None)
    return Base(branches, scale, proxy, rate, probe, _load_data(config, scale) if config.base_data else None)


def _load_data(config: RunConfig, scale: Scale) -> ValSet:
    """A seeded sample of --base-data, with half as many tokens as a proxy reads of the target."""
    assert scale.context and scale.read_tokens
    options: dict[str, Any] = {"tokenizer": config.tokenizer, "block_size": scale.context, "seed": config.seed}
    whole = load_valset(as_list(config.base_data), eval_bundle=config.loading()["eval_bundle"], **options)
    data = thin_items(whole, np.diff(whole.offsets), scale.read_tokens // 2, config.seed)
    if len(np.unique(data.passage)) < 2:
        raise QuadmixError("--base-data holds one text, which gives no interval. Give 30 or more, one per row.")
    return replace(data, protected=None, held_out_ids=None, solution=None)  # type: ignore[arg-type]
