"""How many planted CORE items decontamination removes, and how many real documents go with them.

python -m benchmarks.studies.decontamination DATA
"""

import argparse
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.parquet as pq

from quadmix.overlap.matching import BenchmarkHashes, hash_benchmark, overlapping
from quadmix.valset.bundle import bundle_tasks
from quadmix.valset.load import protected_texts

LONG = 10  # words


def layouts(row: dict, delimiter: str) -> tuple[str, str]:
    """A row as plain text, and as a quiz with lettered options and none of the benchmark's labels."""
    if "choices" in row:
        question, options, gold = row["query"], row["choices"], row["gold"]
        plain = question + delimiter + options[gold]
        if options[0] == "A":  # the options are in the query
            question, *options = re.split(r"\n[A-Z]\. ?", question.rpartition("\nAnswer:")[0].replace("\nChoices:", ""))
    elif "context_options" in row:
        question, gold = "Which sentence makes sense?", row["gold"]
        options = [f"{option} {row['continuation']}" for option in row["context_options"]]
        plain = options[gold]
    else:
        question, options, gold = row["context"], ["none of these", row["continuation"], "not known"], 1
        plain = question + delimiter + options[gold]
    question = re.sub(r"(?m)^(?:Question|Q|Context|Passage): |\n(?:Answer|A): ?$", "", question).strip()
    lettered = "".join(f"\n({chr(97 + number)}) {option}" for number, option in enumerate(options))
    return plain, f"7. {question}{lettered}\nCorrect: ({chr(97 + gold)})"


def removed(texts: list[str], runs: BenchmarkHashes) -> np.ndarray:
    return overlapping(pa.array(texts, pa.large_string()), runs)


def real_texts(data: Path) -> Iterator[tuple[str, list[str]]]:
    yield "corpus", pq.read_table(data / "corpus")["text"].to_pylist()
    sources = data / "sources"
    yield "manuals", pq.read_table(sources / "manuals")["text"].to_pylist()
    files = sorted((sources / "dictionary").rglob("*.zst"))
    lines = [line for file in files for line in pa.input_stream(file).read().splitlines()]
    yield "dictionary", [orjson.loads(line)["content"] for line in lines]
    yield "textbooks", [file.read_text(encoding="utf-8") for file in sorted((sources / "textbooks").rglob("*.md"))]


def main(data: Path) -> None:
    runs = hash_benchmark(protected_texts("core", eval_bundle=data / "eval_bundle"))
    print("| Real documents | Count | Removed |\n|---|---|---|")
    for name, texts in real_texts(data):
        found = removed(texts, runs)
        print(f"| {name} | {len(texts):,} | {found.sum()} ({found.mean():.2%}) |")
        if name == "corpus":  # clean pages to plant the items in
            pages = [text[:600] for text, gone in zip(texts, found, strict=True) if not gone and len(text) > 600]

    print(f"\n| Task | Items | Missed plain | as a quiz | Of {LONG} words or more | Missed plain | as a quiz |")
    print("|---" * 7 + "|")
    random, total = np.random.default_rng(0), np.zeros(6, int)
    for task in bundle_tasks(data / "eval_bundle"):
        items = [layouts(orjson.loads(line), task.delimiter) for line in task.file.read_bytes().splitlines()]
        long = np.array([len(plain.split()) >= LONG for plain, _ in items])
        missed = []
        for layout in zip(*items, strict=True):
            around = [pages[number] for number in random.integers(len(pages), size=len(items))]
            planted = [f"{page[:300]}\n\n{item}\n\n{page[300:]}" for item, page in zip(layout, around, strict=True)]
            missed.append(~removed(planted, runs))
        counts = [len(items), *np.sum(missed, axis=1), long.sum(), *np.sum(missed & long, axis=1)]
        total += counts
        print(f"| {task.label} |", *(f"{count:,} |" for count in counts))
    print("| All |", *(f"{count:,} |" for count in total))
    print(
        f"\nOf {LONG} words or more, removed: {1 - total[4] / total[3]:.2%} plain, {1 - total[5] / total[3]:.2%} quiz"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with eval_bundle/, corpus/ and sources/")
    main(parser.parse_args().data)
