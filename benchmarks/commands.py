"""Start-up, and how the commands grow with their input, from the command line and from Python."""

from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import quadmix
from benchmarks.harness import Row, command, seconds
from benchmarks.indexing import FLAGS, SCORES
from benchmarks.selection import paper_recipe
from quadmix.recipe.recipe import save_recipe

COLUMNS = {"domain": "source", "quality": SCORES}


def measure(data: Path, scratch: Path) -> Iterator[Row]:
    yield Row("`quadmix --help`", min(command("--help")[0] for _ in range(5)), "s")
    table, recipe = pq.read_table(data / "corpus"), scratch / "recipe.json"
    save_recipe(paper_recipe(tuple(table["source"].unique().to_pylist()), tuple(SCORES)), recipe)
    corpora = {
        "1,000 documents": write(table[:1000], scratch / "small", 1),
        "100 MB in 8 shards": data / "corpus",
        "100 MB in 2,000 shards": write(table, scratch / "many", 2000),
        "500 MB in one row group": write(
            pa.concat_tables(distinct_copy(table, n) for n in range(5)), scratch / "huge", 1
        ),
    }
    outputs = (scratch / f"out-{number}" for number in count())

    def sample_line(corpus: Path) -> list[object]:
        return ["sample", corpus, *FLAGS, "--recipe", recipe, "-o", next(outputs)]

    def sample(corpus: Path) -> None:
        quadmix.sample(corpus, recipe=recipe, output=next(outputs), **COLUMNS)

    fresh = dict.fromkeys(("NUMBA_CACHE_DIR", "QUADMIX_CACHE"), str(scratch / "fresh"))
    first = command(*sample_line(scratch / "small"), env=fresh)[0]
    yield Row("`sample`, 1,000 documents, first use after installing", first, "s", note="Numba compiles")
    sample(write(table[-1000:], scratch / "warm-up", 1))
    for name, corpus in corpora.items():

        def inspect(corpus: Path = corpus) -> None:
            quadmix.inspect(corpus, **COLUMNS)

        yield both(f"`inspect`, {name}", ["inspect", corpus, *FLAGS], inspect, cached=False)
        yield both(f"`inspect`, {name}, indexed", ["inspect", corpus, *FLAGS], inspect)
        yield both(f"`sample`, {name}, indexed", sample_line(corpus), lambda corpus=corpus: sample(corpus))
    for name, cap in (("10 items a task", 10), ("all of CORE", 0)):

        def info(cap: int = cap) -> None:
            quadmix.valset_info("core", eval_bundle=data / "eval_bundle", num_samples_per_task=cap)

        line = ["valset", "info", "core", "--eval-bundle", data / "eval_bundle", "--num-samples-per-task", cap]
        yield both(f"`valset info`, {name}", line, info, cached=False)
        yield both(f"`valset info`, {name}, cached", line, info)


def distinct_copy(table: pa.Table, number: int) -> pa.Table:
    """Its texts end in `number`, so that none is left out as an exact copy."""
    texts = pc.binary_join_element_wise(table["text"].cast(pa.string()), str(number), " ")
    return table.set_column(table.schema.get_field_index("text"), "text", texts)


def write(table: pa.Table, folder: Path, shards: int) -> Path:
    folder.mkdir()
    for number in range(shards):
        start, stop = len(table) * number // shards, len(table) * (number + 1) // shards
        pq.write_table(table[start:stop], folder / f"{number}.parquet")
    return folder


def both(work: str, line: list[object], function: Callable[[], None], cached: bool = True) -> Row:
    """The function runs in this process, which has started up already, so the difference is the fixed cost."""
    with TemporaryDirectory() as empty:
        wall, peak = command(*line, env={} if cached else {"QUADMIX_CACHE": empty})
    return Row(work, wall, "s", note=f"{seconds(function):.2g} s from Python; peak {peak:.0f} MB")
