"""How large a run is: its proxies, and the parts of the corpus that they draw from."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from quadmix.base.names import as_list
from quadmix.base.sizes import parse_size
from quadmix.config.commands import RunConfig
from quadmix.config.options import QuickOption, split_rung
from quadmix.config.presets import PRESETS, Shape, preset
from quadmix.errors import QuadmixError
from quadmix.proxy.backend import ProxySpec
from quadmix.recipe.budget import check_budget

Window = tuple[float, float]  # the documents whose seeded draw in [0, 1) lies between the two

_DEFAULT_SELECTION = 0.05  # of the corpus, as in the paper
_AMPLE_POOL = 50_000_000  # tokens; a pool this small costs nothing, and more documents steady the proxies
_LEAST_DOCUMENTS, _LEAST_TOKENS = 50, 1000
_NEAR_MULTIPLES = (2.0, 0.5)


@dataclass(frozen=True)
class Scale:
    proxy: str
    proxy_tokens: int
    proxies: dict[str, int]  # by method; one that is not named takes the guided number
    verdict_seeds: int
    scored_tokens: int | None  # the validation set is capped to about this many
    larger: float | None = None  # the verdict's second rung has this many times the first one's compute
    multiples: tuple[float, ...] = _NEAR_MULTIPLES  # of the verdict's tokens, for random data; nearest first
    context: int | None = None  # of a pretrained base, in place of the preset's
    read_tokens: int | None = None  # each part of the validation set is cut to this many, contexts included


_LADDER: dict[str, Any] = {"larger": 10, "multiples": (*_NEAR_MULTIPLES, 4.0, 0.25)}
_SCALES = {
    ("cpu", True): Scale("tiny", 320_000, {"guided": 16, "paper": 40}, 6, 32_000),
    ("cpu", False): Scale("small", 3_000_000, {"guided": 32, "paper": 128}, 5, 100_000, **_LADDER),
    ("cuda", True): Scale("1m", 20_000_000, {"guided": 24, "paper": 64}, 5, 100_000),
    ("cuda", False): Scale("1m", 1_000_000_000, {"guided": 96, "paper": 3000}, 5, None, **_LADDER),
}


def scale_for(config: QuickOption, device: str) -> Scale:
    """It depends on the kind of device alone, so that the number of workers never changes a result."""
    return _SCALES[device, config.quick]


@dataclass(frozen=True)
class Rung:
    """One size of proxy in the verdict."""

    proxy: ProxySpec
    windows: list[Window]  # one per seed

    @property
    def span(self) -> Window:
        return self.windows[0][0], self.windows[-1][1]

    @property
    def compute(self) -> float:
        return _compute(self.proxy.shape, self.proxy.tokens)

    def unseen_share(self, seen: Window) -> float:
        """Of its documents, the share outside the window that the search has `seen`."""
        start, stop = self.span
        return (stop - max(start, seen[1])) / (stop - start)


@dataclass(frozen=True)
class RunPlan:
    tokens: int  # the budget
    proxies: int  # 0 where there is no search
    repeats: int  # recipes that are trained again on another seed, to measure the noise
    search_proxy: ProxySpec
    search_window: Window
    rungs: tuple[Rung, ...]  # by rising compute
    multiples: tuple[float, ...]
    shared_base: ProxySpec | None = None  # what the search's proxies branch from

    @property
    def verdict_proxy(self) -> ProxySpec:
        return self.rungs[-1].proxy

    @property
    def verdict_windows(self) -> list[Window]:
        return self.rungs[-1].windows

    @property
    def pooled_share(self) -> float:
        """The end of the highest window. A streamed corpus's text is kept up to it."""
        return max(self.search_window[1], *(rung.span[1] for rung in self.rungs))

    def with_proxy(self, spec: ProxySpec) -> "RunPlan":
        """With `spec` as the search's proxy and every rung's, each at its own tokens."""
        rungs = tuple(replace(rung, proxy=replace(spec, tokens=rung.proxy.tokens)) for rung in self.rungs)
        return replace(self, search_proxy=replace(spec, tokens=self.search_proxy.tokens), rungs=rungs)


def make_plan(
    config: RunConfig, scale: Scale, documents: int, corpus_tokens: int, vocabulary: int, searches: bool = True
) -> RunPlan:
    budget = round(_DEFAULT_SELECTION * corpus_tokens) if config.tokens is None else parse_size(config.tokens)
    check_budget(corpus_tokens, budget, config.max_repeats)
    if documents < _LEAST_DOCUMENTS or budget < _LEAST_TOKENS:
        raise QuadmixError(
            f"A run needs {_LEAST_DOCUMENTS} documents and a budget of {_LEAST_TOKENS:,} tokens at least, but there "
            f"are {documents:,} documents and a budget of {budget:,}. Add data or raise --tokens."
        )
    # At half the budget or less, half of the corpus is left for the verdict.
    tokens = min(scale.proxy_tokens, budget // 2) if config.proxy_tokens is None else parse_size(config.proxy_tokens)
    if tokens > budget:
        raise QuadmixError(f"--proxy-tokens is {tokens:,}, more than the budget of {budget:,}. Lower it.")

    def proxy(name: str, tokens: int) -> ProxySpec:
        shape, training = preset(name)
        training = replace(training, negatives=None) if config.softmax == "exact" else training
        return ProxySpec(name, replace(shape, vocabulary=-(-vocabulary // 256) * 256), training, tokens)

    def width(tokens: int) -> float:
        """A pool that is to the proxy's tokens as the corpus is to the budget repeats documents as the output will."""
        return max(tokens / budget, min(0.5, _AMPLE_POOL / corpus_tokens))

    def rung(spec: ProxySpec) -> Rung:
        if _compute(spec.shape, spec.tokens) > _compute(search.shape, search.tokens):
            spec = replace(spec, training=replace(spec.training, prior=False))  # it stands for the user's model
        # Each seed gets documents of its own, where the corpus has them and they are cheap.
        own, seeds = width(spec.tokens), config.verdict_seeds or scale.verdict_seeds
        first = min(searched, 1 - own)
        span = max(own, min(1 - first, seeds * own, 10 * _AMPLE_POOL / corpus_tokens))
        return Rung(spec, [(start, start + own) for start in (first + np.linspace(0, span - own, seeds)).tolist()])

    search, searched = proxy(config.proxy or scale.proxy, tokens), width(tokens) * searches
    rungs = [rung(proxy(*size)) for size in _rung_sizes(config, scale, search, budget)]
    rungs.sort(key=lambda rung: rung.compute)
    proxies = (config.proxies or scale.proxies.get(config.method, scale.proxies["guided"])) * searches
    return RunPlan(
        tokens=budget,
        proxies=proxies,
        repeats=min(proxies, int(np.clip(proxies // 10, 4, 16))),
        search_proxy=search,
        search_window=(0.0, searched),
        rungs=tuple(rungs),
        multiples=tuple(each for each in scale.multiples if each * budget <= corpus_tokens * config.max_repeats),
        shared_base=_shared_base(config, search, rungs[0].windows[0], corpus_tokens) if config.shared_base else None,
    )


def _shared_base(config: RunConfig, search: ProxySpec, window: Window, corpus_tokens: int) -> ProxySpec:
    if config.base or config.trainer:
        raise QuadmixError("--shared-base is for quadmix's own proxies. Leave it out with --base or --trainer.")
    tokens, most = parse_size(config.shared_base or 0), int((window[1] - window[0]) * corpus_tokens)
    if tokens > most:
        raise QuadmixError(f"--shared-base is {tokens:,} tokens, but its part of the corpus has {most:,}. Lower it.")
    return replace(search, tokens=tokens, training=replace(search.training, decay=False))


def _rung_sizes(config: RunConfig, scale: Scale, search: ProxySpec, budget: int) -> list[tuple[str, int]]:
    """Each rung's preset and tokens. No proxy trains on more than the budget, which is all that the output has."""
    sizes = [(name, tokens or search.tokens) for name, tokens in map(split_rung, as_list(config.verdict_proxy))]
    if sizes and (most := max(tokens for _, tokens in sizes)) > budget:
        raise QuadmixError(f"--verdict-proxy asks for {most:,} tokens, more than the budget of {budget:,}. Lower it.")
    if not sizes:
        sizes = [(search.preset, search.tokens), *([_larger(search, scale.larger, budget)] if scale.larger else [])]
    return list(dict.fromkeys(sizes))


def _larger(search: ProxySpec, times: float, budget: int) -> tuple[str, int]:
    """The smallest larger preset that reaches so many `times` the compute within the budget, or else the largest."""
    names, compute = list(PRESETS), _compute(search.shape, search.tokens)
    for name in names[names.index(search.preset) + 1 :] or names[-1:]:
        shape = PRESETS[name]  # a long context makes attention cost more than it teaches, so parameters count too
        ratio = min(_compute(shape, search.tokens) / compute, shape.body_parameters / search.shape.body_parameters)
        tokens = min(math.ceil(search.tokens * max(times / ratio, 1)), budget)
        if _compute(shape, tokens) >= times * compute:
            break
    return name, tokens


def _compute(shape: Shape, tokens: int) -> float:
    """Training FLOPs as Kaplan et al. (2020) count them: with attention, and without the embeddings."""
    return 6.0 * tokens * (shape.body_parameters + shape.layers * shape.context * shape.width)
