"""The Hugging Face checkpoint that a trainer leaves: checking that it reads our token ids, keeping it, and scoring it.

Only its weights and configuration are kept. Weights must be safetensors, and no code that comes with them is run.
"""

import gc
import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import tokenizers

from quadmix.base.arrays import Floats
from quadmix.base.messages import reason
from quadmix.errors import QuadmixError
from quadmix.io.storage import atomic, read_json, sync_folder
from quadmix.tokenizer import load_tokenizer
from quadmix.valset.losses import document_losses
from quadmix.valset.valset import ValSet

CONFIG = "config.json"
_WEIGHTS = "*.safetensors", "*.safetensors.index.json"
_SAMPLE_ITEMS = 200


def check_tokenizer(output: Path, tokenizer: str, valset: ValSet, required: bool) -> None:
    """The tokenizer saved with the model must give our ids. A trainer that was given ids need not save one."""
    ours, theirs = load_tokenizer(tokenizer).path, output / "tokenizer.json"
    remedy = f"Train with {tokenizer}, or give --tokenizer the trainer's own."
    if not theirs.is_file():
        if required:
            raise QuadmixError(
                "The checkpoint has no tokenizer.json, so nothing shows which ids it reads. Save the tokenizer with "
                f"it, as `tokenizer.save_pretrained` does. {remedy}"
            )
        return
    try:
        both = [tokenizers.Tokenizer.from_file(str(path)) for path in (ours, theirs)]
    except Exception as error:  # the library raises no type of its own
        raise QuadmixError(f"The checkpoint's tokenizer.json cannot be loaded ({reason(error)}).") from None
    sample = valset.take(np.arange(0, len(valset), len(valset) // _SAMPLE_ITEMS + 1))
    texts, ids = sample.with_metadata(tokenizer=tokenizer).texts(), []
    for each in both:
        each.no_padding()
        each.no_truncation()
        ids.append([row.ids for row in each.encode_batch_fast(texts, add_special_tokens=False)])
    # It may have more tokens, such as one for padding.
    if not both[0].get_vocab().items() <= both[1].get_vocab().items() or ids[0] != ids[1]:
        raise QuadmixError(f"The checkpoint has another tokenizer than the run, so its losses would be wrong. {remedy}")


def keep_checkpoint(output: Path, folder: Path) -> None:
    """The configuration comes last, so a folder that has one has all the weights, from one training."""
    files = [path for pattern in _WEIGHTS for path in output.glob(pattern) if path.name.startswith("model")]
    if not files:
        raise QuadmixError("The checkpoint has no model.safetensors. Save it as safetensors; a pickle is never loaded.")
    if not isinstance(read_json(output / CONFIG), dict):
        raise QuadmixError(f"The checkpoint's {CONFIG} describes no model. Save it with `save_pretrained`.")
    for path in [*files, output / CONFIG]:
        sync_folder(folder)
        with atomic(folder / path.name) as partial:
            shutil.copyfile(path, partial)


def discard_checkpoint(folder: Path) -> None:
    for path in [folder / CONFIG, *(path for pattern in _WEIGHTS for path in folder.glob(pattern))]:
        path.unlink(missing_ok=True)


def checkpoint_losses(
    folder: Path, valsets: Sequence[ValSet], tokenizer: str, from_text: bool, device: str
) -> list[Floats]:
    """[items] for each set, which may be NaN. A model trained `from_text` has seen its tokenizer's BOS, if any."""
    import torch

    from quadmix.evaluate.models import Scorer, describe_model, prepend_start

    if not (folder / CONFIG).is_file() or not any(folder.glob("*.safetensors")):
        raise QuadmixError(f"{folder} holds no checkpoint. Train the proxy again.")
    model, vocabulary = describe_model(str(folder), tokenizer), load_tokenizer(tokenizer).vocab_size
    context, start = model.context, model.start if from_text else ()
    read = max(int(np.diff(valset.offsets).max()) for valset in valsets) + len(start) - 1  # not an item's last token
    if context and read > context:
        raise QuadmixError(
            f"The trainer's model reads {context} tokens, but an item needs {read}. Give it the context in job.json, "
            f"or give --block-size {context}."
        )
    scorer = Scorer(model, device, "float32")
    if scorer.vocabulary < vocabulary:
        raise QuadmixError(
            f"The trainer's model has {scorer.vocabulary:,} tokens, but {tokenizer} has {vocabulary:,}. "
            "Give it the vocabulary in job.json, or give --tokenizer the trainer's own."
        )
    losses = [document_losses(each, scorer.scores(prepend_start(each, start), False, None).losses) for each in valsets]
    if device == "cuda":  # the next command needs this GPU's memory
        del scorer
        gc.collect()
        torch.cuda.empty_cache()
    return losses
