"""The pool: a uniform sample of the corpus that proxy models train on.

Documents are chosen from the index by a seeded draw, so only their text is read. They are tokenised once, into
memory-mapped files that all proxies share. These are written part by part, so memory does not grow with the pool.
"""

import shutil
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quadmix.base.progress import progress
from quadmix.corpus.index import CorpusIndex
from quadmix.corpus.kept import pool_draws
from quadmix.corpus.scan import tokenize
from quadmix.corpus.table import DocumentTable
from quadmix.errors import QuadmixError
from quadmix.execution import Executor
from quadmix.io.storage import atomic, fingerprint, read_json, remove_tree, sync_folder, write_json
from quadmix.tokenizer import load_tokenizer

VERSION = 4
_DERIVED = "derived"


@dataclass(frozen=True)
class Pool:
    table: DocumentTable
    tokens: NDArray[np.unsignedinteger]  # all documents end to end, with nothing between them
    offsets: NDArray[np.int64]  # [documents + 1]
    draw: NDArray[np.float64]  # [documents]; those below any threshold are a uniform sample too
    folder: Path

    @property
    def derived(self) -> Path:
        """A folder for what is computed from the pool, which goes when the pool is built again."""
        return self.folder / _DERIVED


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
    for earlier in folder.glob("pool.*.npy"):  # of version 3
        earlier.unlink()
    remove_tree(folder / _DERIVED)
    remove_tree(pieces := folder / ".pieces")

    # Each job writes a file of its own, because writes to one file from several machines are not safe on NFS.
    job, parts = partial(_tokenize_part, index, pieces, start, stop, seed), range(len(index.parts))
    documents = tokens = 0
    with progress("Tokenising the pool", len(parts)) as advance, ExitStack() as stack:

        def create(name: str) -> Any:
            return stack.enter_context(stack.enter_context(atomic(folder / name)).open("wb"))

        store = create("pool.bin")
        files = {name: create(f"pool.{name}.bin") for name in [*_fields(index), "draw", "offsets"]}
        files["offsets"].write(np.zeros(1, np.int64))
        for number, arrays in enumerate(executor.map(job, parts)):
            arrays["offsets"] = tokens + np.cumsum(arrays["tokens"], dtype=np.int64)
            for name, array in arrays.items():
                files[name].write(array.tobytes())
            if len(arrays["key"]):
                with (pieces / str(number)).open("rb") as source:
                    shutil.copyfileobj(source, store, 1 << 22)
                (pieces / str(number)).unlink()
                documents, tokens = documents + len(arrays["key"]), int(arrays["offsets"][-1])
            advance(1)
    remove_tree(pieces)
    sync_folder(folder)
    description = {
        "domains": index.domains,
        "criteria": index.criteria,
        "arrays": {
            name: [array.dtype.name, [documents + (name == "offsets"), *array.shape[1:]]]
            for name, array in arrays.items()
        },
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
        arrays = {
            name: np.asarray(_mapped(folder / f"pool.{name}.bin", dtype, shape, "c"))
            for name, (dtype, shape) in manifest["arrays"].items()
        }
        offsets, draw = arrays.pop("offsets"), arrays.pop("draw")
        tokens = _mapped(folder / "pool.bin", manifest["dtype"], [int(offsets[-1])], "r")
    except (OSError, ValueError, EOFError) as error:
        raise QuadmixError(f"The pool in {folder} is damaged ({error}). Run the command again.") from None
    table = DocumentTable(**arrays, domains=tuple(manifest["domains"]), criteria=tuple(manifest["criteria"]))
    return Pool(table, tokens, offsets, draw, folder)


def discard_derived(pools: Path) -> None:
    """Of every pool in the folder `pools`. Windows keeps a file that a worker still maps."""
    for folder in pools.glob(f"*/{_DERIVED}"):
        shutil.rmtree(folder, ignore_errors=True)


def _mapped(path: Path, dtype: str, shape: list[int], mode: Any) -> NDArray[Any]:
    return np.memmap(path, dtype, mode, shape=tuple(shape)) if all(shape) else np.empty(shape, dtype)


def _fields(index: CorpusIndex) -> list[str]:
    """Those of the table that have a value for each document."""
    return ["domain", "scores", "tokens", "key", "row", *["absent"] * bool(index.absent_scores)]


def _tokenize_part(
    index: CorpusIndex, pieces: Path, start: float, stop: float, seed: int, number: int
) -> dict[str, NDArray[Any]]:
    """Write the tokens of the part's documents in the window. Returns their fields and draws."""
    table = index.table(number)
    draw = pool_draws(table.key, seed)
    chosen = np.flatnonzero((draw >= start) & (draw < stop))
    arrays = {name: getattr(table, name)[chosen] for name in _fields(index)} | {"draw": draw[chosen]}
    if len(chosen):
        count = 0
        with atomic(pieces / str(number), durable=False) as path, path.open("wb") as file:
            for batch in index.read(number, table.row[chosen], [index.spec.text]):
                tokens, _ = tokenize(index.texts(batch), index.tokenizer)
                file.write(tokens.data)
                count += len(tokens)
        if count != arrays["tokens"].sum():
            raise QuadmixError(f"{index.parts[number].path} changed since it was indexed. Run the command again.")
    return arrays
