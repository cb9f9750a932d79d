"""gpt2's answers to the first items of every CORE task, by the plain loop."""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

from benchmarks.plain import evaluation as plain

MODEL, CONTEXT, ITEMS = "openai-community/gpt2", 1024, 30


def plain_answers(bundle: Path, folder: Path) -> list[dict[str, Any]]:
    """An hour's work for one core. Each answer is appended to a file in `folder`, so a second call resumes."""
    file = folder / "answers.jsonl"
    file.touch()
    found = [json.loads(line) for line in file.read_text().splitlines()]
    done = {(answer["task"], answer["index"]) for answer in found}
    tasks = plain.read_tasks(bundle, ITEMS)
    if todo := [(task, index) for index in range(ITEMS) for task in tasks if (task.label, index) not in done]:
        model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()
        tokenizer = Tokenizer.from_pretrained(MODEL)
    for task, index in todo:
        answer = plain.answer(model, tokenizer, task, index, CONTEXT)
        found.append({"task": task.label, "index": index, "row": task.rows[index]["row"]} | answer._asdict())
        with file.open("a") as out:
            print(json.dumps(found[-1]), file=out)
    return found


if __name__ == "__main__":
    plain_answers(Path(sys.argv[1]), Path(sys.argv[2]))
