"""gpt2's accuracy on whole CORE tasks, beside the table that comes with the eval bundle.

QUADMIX_STUDY_TASKS names other tasks, with commas between.
"""

import csv
import os
from pathlib import Path

import quadmix
from benchmarks.harness import Row

TASKS = os.environ.get("QUADMIX_STUDY_TASKS", "copa,winograd,openbook_qa,bigbench_repeat_copy_logic").split(",")


def measure(data: Path, scratch: Path) -> list[Row]:
    with (data / "core_gpt2.csv").open(encoding="utf-8") as file:
        table = {row["task"]: row["accuracy"] for row in csv.DictReader(file)}
    tasks, rows = quadmix.eval("openai-community/gpt2", task=TASKS, eval_bundle=data / "eval_bundle").tasks, []
    for name, task in tasks.items():
        note = f"± {task.accuracy_standard_error:.4f}, {task.questions:,} items; the table has {float(table[name]):.4f}"
        rows.append(Row(f"Accuracy of gpt2 on {name}", task.accuracy, "", note=note))
    return rows
