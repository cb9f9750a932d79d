"""A trainer that starts in milliseconds: it counts the words of JSONL data, and scores the items' text by the counts.

It records each call in the folder $CALLS. $REPORT is `items` or `means`; `broken` makes it fail.
"""

import json
import math
import os
import sys
from collections import Counter, defaultdict
from pathlib import Path

given = {flag[2:]: value for flag, value in zip(sys.argv[-12::2], sys.argv[-11::2], strict=True)}
job, report = json.loads(Path(given["job"]).read_text()), os.environ.get("REPORT", "items")
items = [json.loads(line) for line in Path(job["items"]).read_bytes().splitlines()]
call = given | {"own": sys.argv[1:-12], "ids": [item["id"] for item in items]}
with Path(os.environ["CALLS"], "calls.jsonl").open("a") as file:
    file.write(json.dumps(call) + "\n")

lines = [line for path in job["files"] for line in Path(path).read_bytes().splitlines()]
counts = Counter(word for line in lines for word in json.loads(line)["text"].split())
losses, total = defaultdict(list), counts.total() + 400
for item in items:
    words = "".join(item["text"][start:stop] for start, stop in item["spans"]).split() or [""]
    losses[item["task"]].append(sum(-math.log((counts[word] + 1) / total) for word in words) / len(words))
means = {task: sum(values) / len(values) for task, values in losses.items()}
Path(given["output"], "losses.json").write_text(json.dumps(means if report == "means" else losses))
if report == "broken":
    print(*(f"step {step}" for step in range(100)), sep="\n", flush=True)
    sys.exit("CUDA out of memory")
