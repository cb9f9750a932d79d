"""The interface of an annotator: it is fitted on a sample of the corpus, and then adds columns to each batch."""

from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import pyarrow as pa
from numpy.typing import NDArray

from quadmix.annotators.words import Texts
from quadmix.valset.valset import ValSet

BUILT_IN = (
    "clusters",
    "statistics",
    "similarity",
    "value",
)  # modules with an `annotator`, in their columns' order
FITTED = ("clusters", "similarity", "value")  # these save what they fit, with `saved.py`

Columns = Sequence[NDArray[Any] | pa.Array]  # each has a value per text
Annotate = Callable[[Texts], Columns]  # it is sent to workers, so it must pickle


class BuiltInOptions(NamedTuple):
    """The options from which a built-in module's `annotator(options)` gives its annotator, or None."""

    clusters: int  # 0 for none
    statistics: bool
    target: ValSet | None  # the validation set's search part
    tokenizer: str  # the target's
    earlier: Mapping[str, dict[str, Any]]  # by annotator, the settings of models that stand in for a target


class Annotator(Protocol):
    @property
    def columns(self) -> dict[str, pa.DataType]:
        """The columns that it adds. A string column is the domain; a number is a score, and higher is better."""

    @property
    def settings(self) -> dict[str, Any]:
        """All that its values depend on, apart from the corpus and the seed."""

    def fit(self, sample: Texts, seed: int, work: Path) -> Annotate:
        """Learn from a sample of the corpus. A model that is already saved in `work` is used as it is."""


def built_in_annotators(options: BuiltInOptions) -> list[Annotator]:
    offered = (import_module(f"quadmix.annotators.{name}").annotator(options) for name in BUILT_IN)
    return [annotator for annotator in offered if annotator is not None]
