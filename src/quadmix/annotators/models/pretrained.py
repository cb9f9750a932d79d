"""What the transformers models share: loading without pickles or code, and batches of texts of one length."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from quadmix.annotators.models.source import ModelOptions
from quadmix.base.extras import import_transformers
from quadmix.errors import QuadmixError

FILES = ("*.safetensors", "*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja")
_TEXTS_AHEAD = 512  # tokenised while a GPU works on as many others
_BATCH_TOKENS = {"cpu": 1024, "cuda": 32_768}
_CHARACTERS_PER_TOKEN = 16  # more than any ordinary text has, so the rest need not be tokenised


def model_dtype(device: str) -> torch.dtype:
    """bf16 on a card that has it. Older ones would emulate it slowly, and fp16 overflows in models such as T5."""
    native = device == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if native else torch.float32


def check_folder(path: Path) -> None:
    if not (path / "config.json").is_file() or not any(path.glob("*.safetensors")):
        raise QuadmixError(
            f"{path} lacks config.json or safetensors weights. Give a model that has both: pickled weights, such as "
            "pytorch_model.bin, are never loaded."
        )


def load_part(auto_class: str, path: Path | str, options: ModelOptions, **arguments: Any) -> Any:
    """A configuration, tokenizer or model, by the name of its class in transformers."""
    transformers = import_transformers()
    transformers.logging.set_verbosity_error()
    try:
        return getattr(transformers, auto_class).from_pretrained(
            path, trust_remote_code=options.trust_remote_code, **arguments
        )
    except ValueError as error:
        if "trust_remote_code" in str(error):
            raise QuadmixError(f"{path} needs code of its own. If you trust it, give --trust-remote-code.") from None
        raise


def load_model(auto_class: str, path: Path, options: ModelOptions) -> Any:
    weights = {"dtype": model_dtype(options.device), "use_safetensors": True, "output_loading_info": True}
    model, loading = load_part(auto_class, path, options, **weights)
    check_whole(path, loading["missing_keys"])
    return model.to(options.device).eval()


def check_whole(path: Path, missing: Iterable[str]) -> None:
    if missing := sorted(missing):
        raise QuadmixError(
            f"{path} lacks weights ({missing[0]}), so it would give noise. Check the model and its kind."
        )


def load_tokenizer(path: Path, options: ModelOptions) -> Any:
    tokenizer = load_part("AutoTokenizer", path, options, truncation_side="right")
    # Without its files, transformers gives a tokenizer that knows no word.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise QuadmixError(f"{path} has no tokenizer. Save the model's tokenizer in the same folder.")
    return tokenizer


def token_limit(config: Any, tokenizer: Any, options: ModelOptions) -> int:
    positions = getattr(config.get_text_config(), "max_position_embeddings", None) or 0
    return min(options.max_tokens, tokenizer.model_max_length, positions if positions > 0 else options.max_tokens)


def encode(tokenizer: Any, texts: list[str], limit: int, **arguments: Any) -> list[list[int]]:
    """The first `limit` tokens of each text."""
    heads = [text[: limit * _CHARACTERS_PER_TOKEN] for text in texts]
    return tokenizer(heads, truncation=True, max_length=limit, return_attention_mask=False, **arguments)["input_ids"]


def predictor(
    tokenise: Callable[[list[str]], list[list[int]]],
    forward: Callable[[Tensor, Tensor], Tensor],
    pad: int | None,
    device: str,
    left: bool = False,
) -> Callable[[list[str]], NDArray[np.float32]]:
    """A function from texts to `forward(tokens, mask)` of each. `left` is the side of the padding."""
    if device == "cuda":  # cuDNN would plan each new shape of a batch anew; this process is a worker
        torch.backends.cuda.enable_cudnn_sdp(False)

    def predict(texts: list[str]) -> NDArray[np.float32]:
        step = _TEXTS_AHEAD if device == "cuda" else len(texts)
        with ThreadPoolExecutor(1) as ahead:
            parts = ahead.map(tokenise, [texts[first : first + step] for first in range(0, len(texts), step)])
            return np.concatenate([_in_batches(forward, rows, pad, device, left) for rows in parts])

    return predict


@torch.inference_mode()
def _in_batches(
    forward: Callable[[Tensor, Tensor], Tensor], rows: list[list[int]], pad: int | None, device: str, left: bool
) -> NDArray[np.float32]:
    """`forward(tokens, mask)` of every row. Rows of nearly one length go together; with no `pad`, one at a time."""
    order = sorted(range(len(rows)), key=lambda row: -len(rows[row]))
    outputs, done = [], 0
    while done < len(order):
        width = max(len(rows[order[done]]), 1)
        chosen = order[done : done + (1 if pad is None else max(_BATCH_TOKENS[device] // width, 1))]
        tokens, mask = np.full((len(chosen), width), pad or 0), np.zeros((len(chosen), width), np.int64)
        for i, row in enumerate(chosen):
            span = slice(width - len(rows[row]), None) if left else slice(len(rows[row]))
            tokens[i, span], mask[i, span] = rows[row], 1
        outputs.append(forward(torch.from_numpy(tokens).to(device), torch.from_numpy(mask).to(device)))
        done += len(chosen)
    return torch.cat(outputs).float().cpu().numpy()[np.argsort(order)]
