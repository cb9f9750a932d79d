"""Any sequence classifier, such as FineWeb-Edu's, and NVIDIA's, whose weights follow a layout of their own."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from quadmix.annotators.models import pretrained
from quadmix.annotators.models.source import Model, ModelOptions
from quadmix.base.extras import import_transformers
from quadmix.io.storage import read_json

FILES = pretrained.FILES
USES_GPU = True


def load(path: Path, options: ModelOptions) -> Model:
    """A lone output is given as it is, and several as probabilities."""
    pretrained.check_folder(path)
    if {"base_model", "fc_dropout"} <= (saved := read_json(path / "config.json")).keys():
        model = _load_nvidia(path, saved, options)
    else:
        model = pretrained.load_model("AutoModelForSequenceClassification", path, options)
    config, tokenizer = model.config, pretrained.load_tokenizer(path, options)
    _end_in_fp32(model, config.num_labels)
    limit = pretrained.token_limit(config, tokenizer, options)
    # A decoder finds its last token by the configuration's padding id. XLNet takes the last position, padded or not.
    pad = None if config.model_type == "xlnet" else getattr(config.get_text_config(), "pad_token_id", None)

    def forward(tokens: Tensor, mask: Tensor) -> Tensor:
        logits = model(input_ids=tokens, attention_mask=mask)["logits"].float()
        if logits.shape[1] == 1 or config.problem_type == "regression":
            return logits
        return logits.sigmoid() if config.problem_type == "multi_label_classification" else logits.softmax(dim=1)

    return Model(
        [str(config.id2label[index]) for index in range(config.num_labels)],
        pretrained.predictor(lambda texts: pretrained.encode(tokenizer, texts, limit), forward, pad, options.device),
    )


def _end_in_fp32(model: torch.nn.Module, labels: int) -> None:
    """bf16 has only 96 values from 2.5 to 4, so scores in it would tie everywhere."""
    outputs = [each for each in model.modules() if isinstance(each, torch.nn.Linear) and each.out_features == labels]
    for layer in outputs[-1:]:
        layer.float().register_forward_pre_hook(lambda _, inputs: (inputs[0].float(),))


class _Nvidia(torch.nn.Module):
    """An encoder, and a linear layer on its first position."""

    def __init__(self, encoder: Any) -> None:
        super().__init__()
        self.model, self.config = encoder, encoder.config
        self.fc = torch.nn.Linear(self.config.hidden_size, self.config.num_labels)

    def forward(self, **inputs: Tensor) -> dict[str, Tensor]:
        return {"logits": self.fc(self.model(**inputs).last_hidden_state[:, 0])}


def _load_nvidia(path: Path, saved: dict[str, Any], options: ModelOptions) -> _Nvidia:
    """Only the shape comes from the base model. Its own weights would all be replaced, and may be a pickle."""
    config = pretrained.load_part("AutoConfig", saved["base_model"], options)
    config.id2label = {int(index): label for index, label in saved["id2label"].items()}
    encoder = import_transformers().AutoModel.from_config(
        config, dtype=torch.float32, trust_remote_code=options.trust_remote_code
    )
    model = _Nvidia(encoder)
    pretrained.check_whole(
        path, model.load_state_dict(load_file(path / "model.safetensors"), strict=False).missing_keys
    )
    return model.to(options.device, pretrained.model_dtype(options.device)).eval()
