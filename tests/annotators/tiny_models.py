"""Models with random weights, saved in the layouts of the real ones."""

import torch
import transformers
from huggingface_hub import PyTorchModelHubMixin
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from quadmix.annotators.models.askllm import ANSWER_CUE, PROMPT
from tests.annotators.topics import COMMON, TOPICS

SPECIAL = {"pad_token": "<pad>", "eos_token": "</s>", "bos_token": "<s>", "unk_token": "<unk>"}
WORDS = [*SPECIAL.values(), *COMMON, *(word for words in TOPICS.values() for word in words), "Yes", "."]
WORDS += [word for word, _ in pre_tokenizers.Whitespace().pre_tokenize_str(PROMPT + ANSWER_CUE + " user assistant")]
VOCABULARY = {word: token for token, word in enumerate(dict.fromkeys(WORDS))}
SHAPE = {"vocab_size": len(VOCABULARY), "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SHAPE |= {"intermediate_size": 32, "initializer_range": 0.5}
CHAT = "{% for turn in messages %}<s> user {{ turn.content }} </s>{% endfor %}"
CHAT += "{% if add_generation_prompt %} <s> assistant{% endif %}"


def save_tokenizer(folder, template="<s> $A </s>", **options):
    core = Tokenizer(models.WordLevel(VOCABULARY, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    core.post_processor = processors.TemplateProcessing(template, special_tokens=[("<s>", 2), ("</s>", 1)])
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, **SPECIAL, **options).save_pretrained(folder)
    return folder


def save(folder, auto_class, config, **tokenizer):
    torch.manual_seed(0)
    getattr(transformers, auto_class).from_config(config).save_pretrained(folder)
    return save_tokenizer(folder, **tokenizer)


def save_classifier(folder, kind="bert", **settings):
    config = transformers.AutoConfig.for_model(kind, **SHAPE, **settings)
    return save(folder, "AutoModelForSequenceClassification", config)


class Nvidia(torch.nn.Module, PyTorchModelHubMixin):
    def __init__(self, config):
        super().__init__()
        self.model = transformers.AutoModel.from_config(transformers.AutoConfig.from_pretrained(config["base_model"]))
        self.fc = torch.nn.Linear(SHAPE["hidden_size"], len(config["id2label"]))

    def forward(self, tokens):
        return self.fc(self.model(input_ids=tokens).last_hidden_state)[0, 0].softmax(0)


def save_nvidia(folder, id2label):
    """The base model has a configuration and no weights."""
    relative = {"relative_attention": True, "position_biased_input": False, "pos_att_type": ["p2c", "c2p"]}
    transformers.DebertaV2Config(**SHAPE, **relative, position_buckets=16).save_pretrained(folder / "base")
    config = {"base_model": str(folder / "base"), "fc_dropout": 0.2, "id2label": id2label}
    torch.manual_seed(0)
    model = Nvidia(config).eval()
    model.save_pretrained(folder, config=config)
    save_tokenizer(folder)
    return model
