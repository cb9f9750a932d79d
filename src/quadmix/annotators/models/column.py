"""A column that a model fills: one label's value as a score, or the likeliest label as the domain."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from importlib import import_module
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from quadmix.annotators.annotator import Annotate, Columns
from quadmix.annotators.models import KINDS, NICKNAMES
from quadmix.annotators.models.source import Model, ModelFiles, ModelOptions
from quadmix.annotators.words import Texts, is_blank
from quadmix.base.messages import listed, reason
from quadmix.errors import QuadmixError

_COLUMN = re.compile(r"(?:([^=:]+)=)?(.*)", re.DOTALL)
_TEXTS_AT_ONCE = 2048  # bounds the memory of a model with thousands of labels


@dataclass(frozen=True)
class ModelSpec:
    """What the user asked for, as [COLUMN=]KIND:MODEL[#LABEL]."""

    column: str
    kind: str
    model: str
    label: str | None
    is_domain: bool

    @classmethod
    def parse(cls, option: str, is_domain: bool = False) -> "ModelSpec":
        column, rest = _COLUMN.fullmatch(option).groups()  # type: ignore[union-attr]
        name, _, label = rest.partition("#")
        kind, _, model = NICKNAMES.get(name.lower(), name).partition(":")
        model, _, usual_label = model.partition("#")
        if kind.lower() not in KINDS or not model:
            raise QuadmixError(
                f"{option!r} names no model. Write KIND:MODEL, where KIND is one of {', '.join(KINDS)}; "
                f"or give one of {', '.join(NICKNAMES)}."
            )
        if is_domain and label:
            raise QuadmixError(f"--domain-model takes the likeliest of all labels. Leave out #{label}.")
        own_name = name if name.lower() in NICKNAMES else re.sub(r"\.(bin|ftz)$", "", PurePosixPath(model).name)
        column = column or ("domain" if is_domain else re.sub(r"\W+", "_", f"{own_name} {label}".strip()).lower())
        return cls(column, kind.lower(), model, label or usual_label or None, is_domain)

    @property
    def uses_gpu(self) -> bool:
        return import_module(KINDS[self.kind]).USES_GPU

    def fetch(self, options: ModelOptions, commit: str | None = None) -> "ModelColumn":
        files = [*import_module(KINDS[self.kind]).FILES, *(["*.py"] if options.trust_remote_code else [])]
        return ModelColumn(self, ModelFiles.find(self.model, files, commit), options)


@dataclass(frozen=True)
class ModelColumn:
    choice: ModelSpec
    source: ModelFiles
    options: ModelOptions

    @property
    def columns(self) -> dict[str, pa.DataType]:
        return {self.choice.column: pa.string() if self.choice.is_domain else pa.float32()}

    @property
    def settings(self) -> dict[str, Any]:
        model = {"model": self.source.name, "revision": self.source.version, "label": self.choice.label}
        return {"annotator": self.choice.kind} | model | self.options._asdict()

    @property
    def option(self) -> str:
        """The value of --scorer or --domain-model that gives this column from any working folder."""
        label = f"#{self.choice.label}" if self.choice.label and not self.choice.is_domain else ""
        return f"{self.choice.column}={self.choice.kind}:{self.source.name}{label}"

    def fit(self, sample: Texts, seed: int, work: Path) -> Annotate:
        return self

    def __call__(self, texts: Texts) -> Columns:
        model = _load(self.choice.kind, self.source, self.options)
        label = self._label(model.labels)
        values = np.full(len(texts), np.nan)
        filled = np.flatnonzero(pc.invert(is_blank(texts.strings)))
        for first in range(0, len(filled), _TEXTS_AT_ONCE):
            rows = filled[first : first + _TEXTS_AT_ONCE]
            try:
                found = model.predict(texts.strings.take(rows).to_pylist())
            except Exception as error:
                raise QuadmixError(
                    f"The model {self.source.name} failed ({reason(error)}). Try fewer --model-tokens or --workers."
                ) from error
            if label is None:
                values[rows] = np.where(np.isnan(found).any(axis=1), np.nan, found.argmax(axis=1))
            else:
                values[rows] = found[:, label]
        if label is None:
            return [pa.array(model.labels).take(pa.array(values, from_pandas=True).cast(pa.int64()))]
        return [values]

    def _label(self, labels: list[str]) -> int | None:
        """The index of the label that is the score. None for a domain."""
        wanted = self.choice.label
        if self.choice.is_domain:
            if len(labels) < 2:
                raise QuadmixError(f"{self.source.name} gives one number, not a label. Give it to --scorer.")
            return None
        if wanted is None and len(labels) == 1:
            return 0
        wanted = (wanted or "").removeprefix("__label__")
        for normalise in (str, str.lower):
            if normalise(wanted) in (spellings := [*map(normalise, labels)]):
                return spellings.index(normalise(wanted))
        fault = f"has no label {wanted!r}" if wanted else "has several labels"
        raise QuadmixError(
            f"{self.source.name} {fault}. End the option with #LABEL, for the one that means good: "
            f"{listed(labels, 30)}."
        )


def check_models(models: Sequence[ModelColumn]) -> None:
    """Each one loads, runs and has its label."""
    for model in models:
        model(Texts(pa.array(["A short text."], pa.large_string())))


@lru_cache(maxsize=16)  # a worker lasts, so it loads each model once
def _load(kind: str, source: ModelFiles, options: ModelOptions) -> Model:
    try:
        return import_module(KINDS[kind]).load(source.path(), options)
    except QuadmixError:
        raise
    except Exception as error:  # the libraries raise many types
        raise QuadmixError(
            f"{source.name} cannot be loaded as a {kind} model ({reason(error)}). Check its kind and its files."
        ) from error
