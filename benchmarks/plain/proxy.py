"""Scoring and training as one would first write them, with `transformers` and full logits."""

from unittest import mock

import numpy as np
import torch
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM
from transformers.models.llama import modeling_llama


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@torch.no_grad()
def padded_document_losses(model, valset, block_size):
    losses = []
    for start, stop in zip(valset.offsets[:-1], valset.offsets[1:], strict=True):
        tokens, mask = torch.zeros(block_size, dtype=torch.int64), torch.zeros(block_size, dtype=torch.bool)
        tokens[: stop - start] = torch.from_numpy(valset.tokens[start:stop].astype(np.int64))
        mask[: stop - start] = torch.from_numpy(valset.scored[start:stop].copy())
        logits = model(tokens[None, :-1], use_cache=False).logits[0]
        losses.append(cross_entropy(logits, tokens[1:], reduction="none")[mask[1:]].mean().item())
    return np.array(losses)


def eager_training(model, batches, learning_rates):
    """One AdamW step on each batch [rows, context + 1]. Returns the steps' losses."""
    parameters = list(model.parameters())
    optimiser = torch.optim.AdamW(parameters, betas=(0.9, 0.95), weight_decay=0.1)
    losses = []
    for batch, learning_rate in zip(batches, learning_rates, strict=True):
        tokens = torch.from_numpy(batch.astype(np.int64)).to(model.device)
        logits = model(tokens[:, :-1], use_cache=False).logits
        loss = cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimiser.param_groups[0]["lr"] = learning_rate
        optimiser.step()
        losses.append(loss.item())
    return np.array(losses)


def _no_mask(**_):
    return None


def compiled_training(shape, device, compile=torch.compile, bf16=True):
    """The same Llama with its body and its loss under `torch.compile`, and fused AdamW. Returns one step's function."""
    sizes = {"hidden_size": shape.width, "intermediate_size": shape.mlp_width, "vocab_size": shape.vocabulary}
    sizes |= {"num_hidden_layers": shape.layers, "num_attention_heads": shape.heads}
    model = LlamaForCausalLM(LlamaConfig(**sizes, tie_word_embeddings=shape.tied, use_cache=False)).to(device)
    optimiser = torch.optim.AdamW(model.parameters(), 4e-4, (0.9, 0.95), weight_decay=0.1, fused=True)
    body = compile(model.model)
    chunk_loss = compile(lambda hidden, wanted: cross_entropy(model.lm_head(hidden).float(), wanted, reduction="sum"))

    def step(batch):
        for tokens in batch.split(16):
            # Compiled, transformers would build a mask, which rules out the flash kernel.
            with (
                mock.patch.object(modeling_llama, "create_causal_mask", _no_mask),
                torch.autocast(device, torch.bfloat16, bf16),
            ):
                hidden = body(tokens[:, :-1]).last_hidden_state.flatten(0, 1)
            cut = hidden.detach().requires_grad_()
            for chunk, wanted in zip(cut.split(8192), tokens[:, 1:].flatten().split(8192), strict=True):
                with torch.autocast(device, torch.bfloat16, bf16):
                    loss = chunk_loss(chunk, wanted)
                (loss / batch[:, 1:].numel()).backward()
            hidden.backward(cut.grad)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
        return loss.item() / len(wanted)

    return step
