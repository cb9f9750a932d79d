"""Which weights of a Hugging Face causal model a proxy trains, and how much memory that takes.

Only layers are trained. The embeddings and the output layer stay frozen: a short run sees few of their rows, and Adam
moves the other rows at the full rate. Sizes come from the config alone, so a model is refused before it is downloaded.
"""

import math
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch

from quadmix.base.extras import import_transformers
from quadmix.base.messages import reason
from quadmix.errors import QuadmixError
from quadmix.io.storage import read_json

_PASS_TOKENS = {"cpu": 1024, "cuda": 16_384}  # per forward and backward pass, if they fit
_ACTIVATION_BYTES = 160  # per token, trained layer and channel
_LOGIT_BYTES = 12  # per token and class
_PROCESS_BYTES = 2**29  # PyTorch itself


class Footprint(NamedTuple):
    """A model's sizes, and what one proxy of it takes on this machine."""

    parameters: int
    layer_parameters: int
    trained_parameters: int
    layers: int
    trained_layers: int
    width: int
    vocabulary: int
    context: int  # tokens per training sequence
    pass_rows: int
    needed_bytes: int
    device_bytes: int
    cores: int


def freeze(model: Any, trained_share: float) -> torch.nn.ModuleList:
    """Freeze all but this share of the layers, from the top. Returns all the layers."""
    lists = [module for module in model.modules() if isinstance(module, torch.nn.ModuleList)]
    # A model that also reads images has a second stack, which text never reaches.
    own = [module for module in lists if module in set(model.get_decoder().modules())] or lists
    if not own:
        raise QuadmixError(f"A {model.config.model_type} model has no stack of layers to train. Give another --base.")
    layers = max(own, key=_count)
    model.requires_grad_(False)
    layers[-math.ceil(trained_share * len(layers)) :].requires_grad_(True)
    return layers


def measure_footprint(
    name: str, folder: Path, trained_share: float, context: int, start_tokens: int, device: str
) -> Footprint:
    """From the config in `folder`. `context` is lowered to what the model can read after its start tokens."""
    if read_json(folder / "config.json").get("quantization_config"):
        raise QuadmixError(f"{name} is quantised, so it cannot be trained. Give the model in full precision.")
    transformers = import_transformers()
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    except Exception as error:  # transformers raises many types
        raise QuadmixError(
            f"{name} cannot be built ({reason(error)}). It must be a causal model that transformers knows, with no "
            "code of its own."
        ) from error
    layers, config = freeze(model, trained_share), config.get_text_config()
    trained = [layer for layer in layers if any(each.requires_grad for each in layer.parameters())]
    trained_parameters = sum(each.numel() for each in model.parameters() if each.requires_grad)
    vocabulary, width = len(model.get_input_embeddings().weight), config.hidden_size
    if (positions := getattr(config, "max_position_embeddings", None) or 0) > 1:
        context = min(context, positions - start_tokens)

    device_bytes = torch.cuda.get_device_properties(0).total_memory if device == "cuda" else _machine_bytes()
    row_bytes = context * (len(trained) * width * _ACTIVATION_BYTES + vocabulary * _LOGIT_BYTES)
    # A CPU's share is fixed, so that its results do not depend on the machine.
    room = device_bytes // 4 if device == "cuda" else 2**29
    pass_rows = max(1, min(_PASS_TOKENS[device] // context, room // row_bytes))
    # fp32 weights, the centred output layer of scoring, and a gradient and two moments for each trained weight.
    needed = 4 * (_count(model) + vocabulary * width + 3 * trained_parameters) + pass_rows * row_bytes + _PROCESS_BYTES
    counts = _count(model), _count(layers), trained_parameters, len(layers), len(trained)
    return Footprint(*counts, width, vocabulary, context, pass_rows, needed, device_bytes, os.cpu_count() or 1)


def _count(module: torch.nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _machine_bytes() -> int:
    """Its memory, or a container's limit."""
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):  # the file is absent, or says "max"
        return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total
