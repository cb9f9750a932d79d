"""Writing tasks as an eval bundle that nanochat reads: `core.yaml`, `eval_meta_data.csv` and a file of rows per task.

nanochat scores every row of a file and draws each one's solved examples from the others. A task with too few rows for
its examples therefore gets fewer examples, and never extra rows, which a search may have seen.
"""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from quadmix.base.progress import log
from quadmix.errors import QuadmixError
from quadmix.evaluate.tasks import Question, Task
from quadmix.io.output import Output, staged
from quadmix.io.record import ALL
from quadmix.io.spreadsheet import to_csv
from quadmix.io.storage import atomic, locked

_COLUMNS = ("Eval Task", "Task Type", "#shots", "#datapoints", "Random baseline")


def write_bundle(tasks: Sequence[Task], folder: Path, inputs: Sequence[Path]) -> None:
    """Replace the bundle in `folder`, unless it is among the resolved `inputs`."""
    if folder.resolve() in inputs:
        raise QuadmixError(f"{folder} is the input, so it is not replaced. Give another --output-dir.")
    uris: dict[str, str] = {}  # by content, so that entries which shared a file still do
    entries, table = [], []
    for task in tasks:
        if len(kinds := {question.kind for question in task.questions}) > 1:
            raise QuadmixError(
                f"{task.name} mixes {' and '.join(sorted(kinds))} items, and a bundle's task has one type. "
                "Give each type its own task."
            )
        kind, rows = kinds.pop(), task.rows or list(map(_row, task.questions))
        shots, uri = min(task.shots, len(rows) - 1), re.sub(r"\W", "_", task.name.lower(), flags=re.ASCII)[:100]
        if shots < task.shots:
            log.warning("%s has %d rows, so it is %d-shot in place of %d.", task.name, len(rows), shots, task.shots)
        while f"{uri}.jsonl" in uris.values():
            uri += "_"
        uri = uris.setdefault("".join(json.dumps(row) + "\n" for row in rows), f"{uri}.jsonl")
        entry = {"label": task.name, "dataset_uri": uri, "num_fewshot": [shots], "icl_task_type": kind}
        entries.append(entry | {"continuation_delimiter": task.delimiter})
        table.append((task.name, kind, shots, len(rows), 100 * task.baseline))
    files = {f"eval_data/{uri}": content.encode() for content, uri in uris.items()}
    files["eval_meta_data.csv"] = to_csv(_COLUMNS, table)
    files["core.yaml"] = yaml.safe_dump({"icl_tasks": entries}, sort_keys=False).encode()  # last, as the summary

    output = Output(folder, "eval bundle")
    with locked(folder), output.staging() as stage:
        for name, content in files.items():
            with atomic(staged(stage, name)) as partial:
                partial.write_bytes(content)
        output.publish(stage, dict.fromkeys(files, ALL), whole=True)


def _row(question: Question) -> dict[str, Any]:
    """For a task with an empty delimiter."""
    contexts, continuations = map(list, zip(*question.options, strict=True))
    if question.kind == "multiple_choice":
        return {"query": contexts[0], "choices": continuations, "gold": question.gold}
    if question.kind == "schema":
        return {"context_options": contexts, "continuation": continuations[0], "gold": question.gold}
    context = contexts[0].rstrip()  # nanochat trims it
    return {"context": context, "continuation": contexts[0][len(context) :] + continuations[0]}
