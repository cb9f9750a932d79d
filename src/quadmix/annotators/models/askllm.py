"""AskLLM (arXiv 2402.09668): the probability that an instruction model, shown a text, answers "yes"."""

from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from quadmix.annotators.models import pretrained
from quadmix.annotators.models.source import Model, ModelOptions
from quadmix.errors import QuadmixError

FILES = pretrained.FILES
USES_GPU = True

PROMPT = (
    "###\n{text}\n###\n\n"
    "Is the text between the ### marks informative material for pretraining a language model? Such text is well "
    "written, holds useful knowledge of the world, and is not spam or harmful. Answer yes or no."
)
ANSWER_CUE = "\nAnswer:"  # for a causal model that has no chat template
_YES = ("yes", "Yes", " yes", " Yes")


def load(path: Path, options: ModelOptions) -> Model:
    pretrained.check_folder(path)
    causal = not pretrained.load_part("AutoConfig", path, options).is_encoder_decoder
    model = pretrained.load_model("AutoModelForCausalLM" if causal else "AutoModelForSeq2SeqLM", path, options)
    tokenizer = pretrained.load_tokenizer(path, options)
    before, after = _prompt(tokenizer, causal)
    room = pretrained.token_limit(model.config, tokenizer, options) - len(before) - len(after)
    if room < 1:
        raise QuadmixError(f"The question alone takes {len(before) + len(after)} tokens. Raise --model-tokens.")
    spellings = tokenizer(list(_YES), add_special_tokens=False)["input_ids"]
    if not (yes := sorted({tokens[0] for tokens in spellings if len(tokens) == 1} - {tokenizer.unk_token_id})):
        raise QuadmixError(f'{path} has no single token for "yes". Choose another model.')
    pad = tokenizer.pad_token_id or 0  # it is masked, so any token will do

    def forward(tokens: Tensor, mask: Tensor) -> Tensor:
        # One step of `generate` gets the positions of padded rows and a decoder's first token right for every model.
        one_step = {"max_new_tokens": 1, "do_sample": False, "num_beams": 1, "use_cache": False, "pad_token_id": pad}
        step = model.generate(tokens, attention_mask=mask, output_logits=True, return_dict_in_generate=True, **one_step)
        return step.logits[0].float().softmax(dim=1)[:, yes].sum(dim=1, keepdim=True)

    def tokenise(texts: list[str]) -> list[list[int]]:
        # A text that spells out a chat marker must not end the user's turn.
        rows = pretrained.encode(tokenizer, texts, room, add_special_tokens=False, split_special_tokens=True)
        return [before + row + after for row in rows]

    return Model(["yes"], pretrained.predictor(tokenise, forward, pad, options.device, left=causal))


def _prompt(tokenizer: Any, causal: bool) -> tuple[list[int], list[int]]:
    """The tokens before and after the text. Only the text is ever cut."""
    opening: list[int] = []
    closing: list[int] = []
    if tokenizer.chat_template:
        turn = [{"role": "user", "content": PROMPT}]
        prompt = tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True, enable_thinking=False)
    else:
        prompt, marked = PROMPT + ANSWER_CUE * causal, tokenizer("yes", return_special_tokens_mask=True)
        tokens, own = marked["input_ids"], np.flatnonzero(np.logical_not(marked["special_tokens_mask"]))
        opening, closing = tokens[: own[0]], [] if causal else tokens[own[-1] + 1 :]
    before, after = tokenizer(prompt.split("{text}"), add_special_tokens=False)["input_ids"]
    return opening + before, after + closing
