"""Any supervised fastText model, such as DCLM's. The file holds no code."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quadmix.annotators.models.source import Model, Options
from quadmix.errors import QuadmixError

FILES = ("*.bin", "*.ftz")
USES_GPU = False


def load(path: Path, options: Options) -> Model:
    try:
        import fasttext
    except ImportError:
        raise QuadmixError("This model needs fastText. Run `pip install 'quadmix[fasttext]'`.") from None
    files = sorted(file for pattern in FILES for file in path.glob(pattern)) if path.is_dir() else [path]
    if len(files) != 1:
        found = ", ".join(file.name for file in files) or "no .bin or .ftz file"
        raise QuadmixError(f"{path} holds {found}. Name one fastText file, as FOLDER/FILE or OWNER/NAME/FILE.")
    model = fasttext.load_model(str(files[0]))
    if (settings := model.f.getArgs()).model != fasttext.FastText.model_name.supervised:
        raise QuadmixError(f"{files[0]} holds word vectors. Give a fastText classifier.")
    labels = model.get_labels()
    return Model([label.removeprefix(settings.label) for label in labels], partial(_predict, model, labels))


def _predict(model: Any, labels: list[str], texts: list[str]) -> NDArray[np.float32]:
    places = {label: place for place, label in enumerate(labels)}
    found = np.zeros((len(texts), len(labels)), np.float32)  # a hierarchical softmax leaves unlikely labels out
    for row, text in zip(found, texts, strict=True):
        names, probabilities = model.predict(" ".join(text.strip().splitlines()), k=-1)
        row[[places[name] for name in names]] = probabilities
        if not names:
            row[:] = np.nan
    return found
