"""How large a run is: its proxies, and the parts of the corpus that they draw from."""

from dataclasses import dataclass, replace

import numpy as np

from quadmix.base.sizes import parse_size
from quadmix.config.commands import RunConfig
from quadmix.config.options import SearchOptions
from quadmix.config.presets import preset
from quadmix.errors import QuadmixError
from quadmix.proxy.backend import ProxySpec
from quadmix.recipe.budget import check_budget

Window = tuple[float, float]  # the documents whose seeded draw in [0, 1) lies between the two

_DEFAULT_SELECTION = 0.05  # of the corpus, as in the paper
_AMPLE_POOL = 50_000_000  # tokens; a pool this small costs nothing, and more documents steady the proxies
_LEAST_DOCUMENTS, _LEAST_TOKENS = 50, 1000


@dataclass(frozen=True)
class Scale:
    proxy: str
    proxy_tokens: int
    proxies: dict[str, int]  # by method; one that is not named takes the guided number
    verdict_seeds: int
    scored_tokens: int | None  # the validation set is capped to about this many


_SCALES = {
    ("cpu", True): Scale("tiny", 320_000, {"guided": 16, "paper": 40}, 8, 32_000),
    ("cpu", False): Scale("small", 3_000_000, {"guided": 32, "paper": 128}, 5, 100_000),
    ("cuda", True): Scale("1m", 20_000_000, {"guided": 24, "paper": 64}, 5, 100_000),
    ("cuda", False): Scale("1m", 1_000_000_000, {"guided": 96, "paper": 3000}, 5, None),
}


def scale_for(config: SearchOptions, device: str) -> Scale:
    """It depends on the kind of device alone, so that the number of workers never changes a result."""
    return _SCALES[device, config.quick]


@dataclass(frozen=True)
class RunPlan:
    tokens: int  # the budget
    proxies: int
    repeats: int  # recipes that are trained again on another seed, to measure the noise
    search_proxy: ProxySpec
    verdict_proxy: ProxySpec
    search_window: Window
    verdict_windows: list[Window]  # one per seed

    @property
    def verdict_span(self) -> Window:
        return self.verdict_windows[0][0], self.verdict_windows[-1][1]

    @property
    def pooled_share(self) -> float:
        """The end of the highest window. A streamed corpus's text is kept up to it."""
        return max(self.search_window[1], self.verdict_span[1])

    @property
    def unseen_share(self) -> float:
        """Of the verdict's documents, the share that the search did not see."""
        start, stop = self.verdict_span
        return (stop - max(start, self.search_window[1])) / (stop - start)


def make_plan(config: RunConfig, scale: Scale, documents: int, corpus_tokens: int, vocabulary: int) -> RunPlan:
    budget = round(_DEFAULT_SELECTION * corpus_tokens) if config.tokens is None else parse_size(config.tokens)
    check_budget(corpus_tokens, budget, config.max_repeats)
    if documents < _LEAST_DOCUMENTS or budget < _LEAST_TOKENS:
        raise QuadmixError(
            f"A search needs {_LEAST_DOCUMENTS} documents and a budget of {_LEAST_TOKENS:,} tokens at least, but there "
            f"are {documents:,} documents and a budget of {budget:,}. Add data or raise --tokens."
        )
    # At half the budget or less, half of the corpus is left for the verdict.
    tokens = min(scale.proxy_tokens, budget // 2) if config.proxy_tokens is None else parse_size(config.proxy_tokens)
    if tokens > budget:
        raise QuadmixError(f"--proxy-tokens is {tokens:,}, more than the budget of {budget:,}. Lower it.")

    def proxy(name: str) -> ProxySpec:
        shape, training = preset(name)
        training = replace(training, negatives=None) if config.softmax == "exact" else training
        return ProxySpec(name, replace(shape, vocabulary=-(-vocabulary // 256) * 256), training, tokens)

    # A pool that is to the proxy's tokens as the corpus is to the budget repeats documents as the output will.
    width = max(tokens / budget, min(0.5, _AMPLE_POOL / corpus_tokens))
    # Each seed of the verdict gets documents of its own, where the corpus has them and they are cheap.
    first, seeds = min(width, 1 - width), config.verdict_seeds or scale.verdict_seeds
    span = max(width, min(1 - first, seeds * width, 10 * _AMPLE_POOL / corpus_tokens))
    starts = first + np.linspace(0, span - width, seeds)
    proxies = config.proxies or scale.proxies.get(config.method, scale.proxies["guided"])
    return RunPlan(
        tokens=budget,
        proxies=proxies,
        repeats=min(proxies, int(np.clip(proxies // 10, 4, 16))),
        search_proxy=proxy(config.proxy or scale.proxy),
        verdict_proxy=proxy(config.verdict_proxy or config.proxy or scale.proxy),
        search_window=(0.0, width),
        verdict_windows=[(start, start + width) for start in starts.tolist()],
    )
