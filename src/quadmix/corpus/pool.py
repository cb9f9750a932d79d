"""The pool: a uniform sample of the corpus that proxy models train on.

Documents are chosen from the index by a seeded draw, so only their text is read. They are tokenised once, into
memory-mapped files that all proxies share.
"""

import shutil
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from quadmix.base.progress import progress
from quadmix.corpus.index import CorpusIndex
from quadmix.corpus.kept import pool_draws
from quadmix.corpus.scan import tokenize
from quadmix.corpus.table import DocumentTable
from quadmix.errors import QuadmixError
from quadmix.execution import Executor
from quadmix.io.storage import atomic, fingerprint, read_json, remove_tree, save_array, sync_folder, write_json
from quadmix.tokenizer import load_tokenizer

VERSION = 3


@dataclass(frozen=True)
class Pool:
    table: DocumentTable
    tokens: NDArray[np.unsignedinteger]  # all documents end to end, with nothing between them
    offsets: NDArray[np.int64]  # [documents + 1]
    draw: NDArray[np.float64]  # [documents]; those below any threshold are a uniform sample too
    folder: Path


def build_pool(index: CorpusIndex, folder: Path, executor: Executor, *, start: float, stop: float, seed: int) -> Pool:
    """The documents whose seeded draw lies in [start, stop). Disjoint ranges give disjoint pools."""
    folder = Path(folder).absolute()
    key = fingerprint(VERSION, index.fingerprint, float(start), float(stop), seed)
    manifest = folder / "pool.json"
    with suppress(QuadmixError):  # an absent or damaged pool is built again
        if read_json(manifest).get("key") == key:
            return open_pool(folder)
    manifest.unlink(missing_ok=True)
    sync_folder(folder)
    remove_tree(pieces := folder / ".pieces")

    tables = list(executor.map(partial(_sample_part, index, start, stop, seed), range(len(index.parts))))
    arrays = {name: np.concatenate([getattr(table, name) for table in tables]) for name in _fields(index)}
    arrays["draw"] = pool_draws(arrays["key"], seed)
    arrays["offsets"] = np.concatenate([[0], np.cumsum(arrays["tokens"], dtype=np.int64)])
    for name, array in arrays.items():
        save_array(folder / f"pool.{name}.npy", array)

    # Each job writes a file of its own, because writes to one file from several machines are not safe on NFS.
    jobs = [(number, table.row, pieces / str(number)) for number, table in enumerate(tables) if len(table)]
    with (
        progress("Tokenising the pool", arrays["offsets"][-1]) as advance,
        atomic(folder / "pool.bin") as path,
        path.open("wb") as store,
    ):
        for (number, _, piece), count in zip(jobs, executor.map(partial(_tokenize_part, index), jobs), strict=True):
            if count != tables[number].tokens.sum():
                raise QuadmixError(f"{index.parts[number].path} changed since it was indexed. Run the command again.")
            with piece.open("rb") as source:
                shutil.copyfileobj(source, store, 1 << 22)
            piece.unlink()
            advance(count)
    remove_tree(pieces)
    sync_folder(folder)
    description = {
        "domains": index.domains,
        "criteria": index.criteria,
        "arrays": list(arrays),
        "dtype": load_tokenizer(index.tokenizer).dtype.name,
    }
    write_json(manifest, {"version": VERSION, "key": key, **description})
    return open_pool(folder)


def open_pool(folder: Path) -> Pool:
    folder = Path(folder)
    manifest = read_json(folder / "pool.json")
    if manifest["version"] > VERSION:
        raise QuadmixError(f"The pool in {folder} was written by a newer quadmix. Upgrade quadmix.")
    try:
        # Copy-on-write maps share their pages between proxies, and Numba and PyTorch take them as plain arrays.
        arrays = {name: np.asarray(np.load(folder / f"pool.{name}.npy", "c")) for name in manifest["arrays"]}
        offsets, draw = arrays.pop("offsets"), arrays.pop("draw")
        count, dtype = int(offsets[-1]), manifest["dtype"]
        tokens = np.memmap(folder / "pool.bin", dtype, "r", shape=(count,)) if count else np.empty(0, dtype)
    except (OSError, ValueError, EOFError) as error:
        raise QuadmixError(f"The pool in {folder} is damaged ({error}). Run the command again.") from None
    table = DocumentTable(**arrays, domains=tuple(manifest["domains"]), criteria=tuple(manifest["criteria"]))
    return Pool(table, tokens, offsets, draw, folder)


def _sample_part(index: CorpusIndex, start: float, stop: float, seed: int, number: int) -> DocumentTable:
    table = index.table(number)
    draw = pool_draws(table.key, seed)
    chosen = np.flatnonzero((draw >= start) & (draw < stop))
    arrays = {name: getattr(table, name)[chosen] for name in _fields(index)}
    return DocumentTable(**arrays, domains=table.domains, criteria=table.criteria)


def _fields(index: CorpusIndex) -> list[str]:
    """Those of the table that have a value for each document."""
    return ["domain", "scores", "tokens", "key", "row", *["absent"] * bool(index.absent_scores)]


def _tokenize_part(index: CorpusIndex, job: tuple[int, NDArray[np.int64], Path]) -> int:
    number, rows, piece = job
    count = 0
    with atomic(piece, durable=False) as path, path.open("wb") as file:
        for batch in index.read(number, rows, [index.spec.text]):
            tokens, _ = tokenize(index.texts(batch), index.tokenizer)
            file.write(tokens.data)
            count += len(tokens)
    return count
