"""Proxies on disk: safetensors under Llama's names, in a folder that `transformers` opens."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from quadmix.config.presets import Shape
from quadmix.errors import QuadmixError
from quadmix.io.storage import atomic, read_json, write_json
from quadmix.proxy.model import Llama
from quadmix.tokenizer import load_tokenizer

_OPTIMISER = "optimiser.safetensors"  # under the trainer's own names
_CONFIG_KEYS = {
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "mlp_width": "intermediate_size",
    "context": "max_position_embeddings",
    "vocabulary": "vocab_size",
    "norm_epsilon": "rms_norm_eps",
    "tied": "tie_word_embeddings",
}
_BLOCK_NAMES = {
    "attention_norm.weight": "input_layernorm",
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "out": "self_attn.o_proj",
    "mlp_norm.weight": "post_attention_layernorm",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
}


def _llama_names(shape: Shape) -> dict[str, str]:
    names = {"embedding": "model.embed_tokens.weight", "norm.weight": "model.norm.weight"}
    for layer in range(shape.layers):
        names |= {f"blocks.{layer}.{own}": f"model.layers.{layer}.{name}.weight" for own, name in _BLOCK_NAMES.items()}
    return names if shape.tied else names | {"head": "lm_head.weight"}


def _reorder(name: str, weight: Tensor, split: tuple[int, int, int]) -> Tensor:
    """Llama's RoPE pairs row i of a head with row i + half; ours pairs neighbours."""
    if not name.endswith(("query", "key")):
        return weight
    return weight.unflatten(0, split).transpose(1, 2).flatten(0, 2)


def save_checkpoint(
    model: Llama,
    folder: Path,
    tokenizer: str,
    optimiser: dict[str, Tensor] | None = None,
    dtype: torch.dtype = torch.float32,
) -> None:
    """The weights are stored in `dtype`, and always loaded as fp32."""
    (folder / _OPTIMISER).unlink(missing_ok=True)
    if optimiser:
        with atomic(folder / _OPTIMISER) as partial:
            save_file({name: tensor.cpu() for name, tensor in optimiser.items()}, partial)
    shape, state = model.shape, model.state_dict()
    weights = {name: _reorder(own, state[own], (shape.heads, -1, 2)) for own, name in _llama_names(shape).items()}
    with atomic(folder / "model.safetensors") as partial:
        save_file(
            {name: weight.to("cpu", dtype).contiguous() for name, weight in weights.items()}, partial, {"format": "pt"}
        )
    config = {key: getattr(shape, field) for field, key in _CONFIG_KEYS.items()}
    rope = {"rope_theta": shape.rope_base, "rope_type": "default"}
    config |= {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "float32",
        "rope_parameters": rope,
    }
    write_json(folder / "config.json", config | {"quadmix_tokenizer": tokenizer})


def checkpoint_tokenizer(folder: Path) -> str | None:
    """The tokenizer that a proxy was trained with."""
    return read_json(folder / "config.json").get("quadmix_tokenizer")


def _shape(config: dict[str, Any]) -> Shape | None:
    if config.get("model_type") != "llama" or any(key not in config for key in _CONFIG_KEYS.values()):
        return None
    rope = config.get("rope_parameters") or {"rope_theta": config.get("rope_theta", Shape.rope_base)}
    shape = Shape(**{field: config[key] for field, key in _CONFIG_KEYS.items()}, rope_base=rope["rope_theta"])
    covered = {
        "hidden_act": "silu",
        "attention_bias": False,
        "mlp_bias": False,
        "rope_scaling": None,
        "quantization_config": None,
        "head_dim": shape.width // shape.heads,
    }
    plain = all(config.get(key) in (value, None) for key, value in covered.items())
    return shape if plain and rope.get("rope_type", "default") == "default" else None


def load_checkpoint(folder: Path) -> Llama | None:
    """None for a model that is not a plain Llama in one safetensors file."""
    config, path = read_json(folder / "config.json"), folder / "model.safetensors"
    if (shape := _shape(config)) is None or not path.is_file():
        return None
    model = Llama(shape, seed=None)
    try:
        weights = load_file(path)
        state = {}
        for own, name in _llama_names(shape).items():
            weight = weights[name]
            if own.endswith(("key", "value")):  # grouped attention: give each query head a copy
                groups = weight.unflatten(0, (-1, shape.width // shape.heads))
                weight = groups.repeat_interleave(shape.heads // len(groups), dim=0).flatten(0, 1)
            state[own] = _reorder(own, weight, (shape.heads, 2, -1))
        model.load_state_dict({"head": state["embedding"]} | state)
    except (SafetensorError, KeyError, RuntimeError) as error:
        raise QuadmixError(f"{path} is damaged or does not fit its config.json ({error}). Replace it.") from error
    return model


def load_start(folder: Path, shape: Shape, tokenizer: str) -> Llama:
    """The model that a proxy of this shape and tokenizer continues from. Its context may differ."""
    if (model := load_checkpoint(folder)) is None or replace(model.shape, context=shape.context) != shape:
        raise QuadmixError(f"{folder} holds no Llama of the proxy's shape. Give a checkpoint of the same preset.")
    own = checkpoint_tokenizer(folder)
    if own and load_tokenizer(own).fingerprint != load_tokenizer(tokenizer).fingerprint:
        raise QuadmixError(f"{folder} was trained with the tokenizer {own}, not {tokenizer}. Give that to --tokenizer.")
    model.shape = shape
    return model


def load_optimiser_state(folder: Path, model: Llama) -> dict[str, Tensor]:
    """The state that was saved with `model`. It is empty if there is none."""
    if not (path := folder / _OPTIMISER).is_file():
        return {}
    remedy = "Delete it to start with a fresh optimiser."
    try:
        state = load_file(path)
    except SafetensorError as error:
        raise QuadmixError(f"{path} is damaged ({error}). {remedy}") from error
    shapes = {f"{name}.{kind}": each.shape for name, each in model.named_parameters() for kind in ("mean", "square")}
    if shapes != {name: tensor.shape for name, tensor in state.items() if not name.endswith("step")}:
        raise QuadmixError(f"{path} does not fit the model beside it. {remedy}")
    return state
