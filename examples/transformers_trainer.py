"""A trainer for `quadmix run --trainer "python examples/transformers_trainer.py"`: a Llama from `transformers`.

It reads the default format, Parquet, trains for one pass in the files' order, and saves a checkpoint for quadmix to
score. Put your own model and loop in its place; docs/trainer.md describes what it is given.
"""

import argparse
import json
import math
from pathlib import Path

import pyarrow.parquet as pq
import torch
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, get_linear_schedule_with_warmup

parser = argparse.ArgumentParser()
for name, kind in {"data": Path, "output": Path, "seed": int, "tokens": int, "size": str, "job": Path}.items():
    parser.add_argument(f"--{name}", type=kind, required=True)
args = parser.parse_args()
job = json.loads(args.job.read_text())
shape, device = job["model"], job["device"]
tokenizer = PreTrainedTokenizerFast(tokenizer_file=job["tokenizer"], split_special_tokens=True)

torch.manual_seed(args.seed)
config = LlamaConfig(
    vocab_size=shape["vocabulary"],
    hidden_size=shape["width"],
    intermediate_size=shape["mlp_width"],
    num_hidden_layers=shape["layers"],
    num_attention_heads=shape["heads"],
    max_position_embeddings=shape["context"],
)
model = LlamaForCausalLM(config).to(device)
rows = max(1, (16_384 if device == "cuda" else 1024) // shape["context"])
batch_tokens = rows * shape["context"]


def batches():
    """Documents end to end, each followed by end-of-text, cut into [rows, context]."""
    waiting = []
    for file in sorted(args.data.glob("*.parquet")):
        for table in pq.ParquetFile(file).iter_batches(256):
            for ids in tokenizer(table["text"].to_pylist()).input_ids:
                waiting += [*ids, job["end_of_text"]]
                while len(waiting) >= batch_tokens:
                    yield torch.tensor(waiting[:batch_tokens]).view(rows, -1)
                    del waiting[:batch_tokens]
    if whole := len(waiting) // shape["context"]:
        yield torch.tensor(waiting[: whole * shape["context"]]).view(whole, -1)


steps = math.ceil(args.tokens / batch_tokens)
optimizer = torch.optim.AdamW(model.parameters(), job["learning_rate"], betas=(0.9, 0.95), weight_decay=0.1)
schedule = get_linear_schedule_with_warmup(optimizer, steps // 25, steps)
for step, batch in zip(range(steps), batches(), strict=False):
    with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
        loss = model(batch.to(device), labels=batch.to(device)).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    schedule.step()
    optimizer.zero_grad()
    if step % 100 == 0:
        print(f"step {step} of {steps}: loss {loss.item():.3f}", flush=True)

model.save_pretrained(args.output)
tokenizer.save_pretrained(args.output)
