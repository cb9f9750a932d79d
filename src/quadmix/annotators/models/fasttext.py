"""Any supervised fastText model, such as DCLM's. The file holds no code."""

import struct
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quadmix.annotators.models.source import Model, ModelOptions
from quadmix.base.extras import import_extra
from quadmix.errors import QuadmixError

FILES = ("*.bin", "*.ftz")
USES_GPU = False

# The file's magic number, its width, its kind and its number of labels.
_HEADER = struct.Struct("<i4xi24xi32xi")
_MAGIC, _CLASSIFIER = 793712314, 3


def load(path: Path, options: ModelOptions) -> Model:
    fasttext = import_extra("fasttext", "fasttext")
    files = sorted(file for pattern in FILES for file in path.glob(pattern)) if path.is_dir() else [path]
    if len(files) != 1:
        found = ", ".join(file.name for file in files) or "no .bin or .ftz file"
        raise QuadmixError(f"{path} holds {found}. Name one fastText file, as FOLDER/FILE or OWNER/NAME/FILE.")
    _check(files[0])
    model = fasttext.load_model(str(files[0]))
    labels = model.get_labels()
    return Model([label.removeprefix("__label__") for label in labels], partial(_predict, model, labels))


def _check(path: Path) -> None:
    """Given a file that is cut short, fastText fills the memory or predicts from what it never read."""
    with path.open("rb") as file:
        magic, width, kind, labels = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size))
        if magic != _MAGIC or kind != _CLASSIFIER:
            raise QuadmixError(f"{path} is not a fastText classifier. Give a supervised model's .bin or .ftz file.")
        # It ends with the output matrix after its shape or, if quantised, with 256 centroids after four sizes.
        file.seek(max(path.stat().st_size - 4 * max(labels, 256) * width - 16, 0))
        tail, shape = file.read(), struct.pack("<qq", labels, width)
    dense = tail[-4 * labels * width - len(shape) :].startswith(shape)
    quantised = any(tail[-4 * 256 * size - 16 :].startswith(struct.pack("<i", size)) for size in (1, width))
    if not (dense or quantised):
        raise QuadmixError(f"{path} is cut short. Download or copy it again.")


def _predict(model: Any, labels: list[str], texts: list[str]) -> NDArray[np.float32]:
    indices = {label: index for index, label in enumerate(labels)}
    found = np.zeros((len(texts), len(labels)), np.float32)  # a hierarchical softmax leaves unlikely labels out
    for row, text in zip(found, texts, strict=True):
        names, probabilities = model.predict(" ".join(text.strip().splitlines()), k=-1)
        row[[indices[name] for name in names]] = probabilities
        if not names:
            row[:] = np.nan
    return found
