"""Everything that decides a run's result. It is saved with the run."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from quadmix.base.credentials import public
from quadmix.base.names import Names, each_once
from quadmix.config import defaults
from quadmix.config.presets import preset
from quadmix.errors import QuadmixError
from quadmix.search.limits import NamedValues
from quadmix.search.methods import find_method
from quadmix.valset.named import FILE_STEMS


@dataclass(frozen=True)
class Settings:
    """The options of `quadmix run`, under the same names. None leaves a size to the device and to `quick`."""

    val_set: Names = "core"
    eval_bundle: str | Path | None = None
    val_source: str | None = None
    val_column: Mapping[str, str] | None = None  # role → column
    num_samples_per_task: int | None = None
    block_size: int = defaults.BLOCK_SIZE
    strategy: str | None = None
    decontaminate: bool = True

    objective: str = "documents"
    task_weight: NamedValues = None
    min_share: NamedValues = None
    max_share: NamedValues = None
    max_repeats: float = defaults.MAX_REPEATS
    tokens: int | str | None = None
    format: str = "parquet"
    tokenizer: str = defaults.TOKENIZER

    method: str = "guided"
    quick: bool = False
    proxies: int | None = None
    proxy: str | None = None
    proxy_tokens: int | str | None = None
    softmax: str = "sampled"
    verdict_proxy: str | None = None
    verdict_seeds: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        method = find_method(self.method)
        for name in filter(None, (self.proxy, self.verdict_proxy)):
            preset(name)
        if self.softmax not in ("sampled", "exact"):
            raise QuadmixError(f"{self.softmax!r} is not a softmax. Give --softmax sampled or exact.")
        for name, least in {"proxies": 2, "verdict_seeds": 3, "max_repeats": 1, "seed": 0}.items():
            if (value := getattr(self, name)) is not None and not least <= value < float("inf"):
                raise QuadmixError(f"--{name.replace('_', '-')} is {value}. Give {least} or more.")
        if (self.min_share or self.max_share) and not method.KEEPS_SHARE_LIMITS:
            raise QuadmixError(
                f"--method {self.method} cannot keep to --min-share or --max-share. Use --method guided."
            )

    def anchored(self) -> "Settings":
        """With local files named by absolute path, so that saved settings work from any folder, and no secrets."""

        def anchor(name: str | Path) -> str:
            return str(Path(name).absolute() if Path(name).exists() else public(str(name)))

        return replace(
            self,
            val_set=[name if name.lower() in FILE_STEMS else anchor(name) for name in each_once(self.val_set)],
            eval_bundle=self.eval_bundle and anchor(self.eval_bundle),
            tokenizer=anchor(self.tokenizer),
        )
