"""How every command writes to a folder that may also hold the user's files.

A hidden record lists each output in the folder, with its files' checksums. Only a file that matches the record is
replaced. New files are staged under a hidden name and entered in the record before they are moved in, so a command that
is killed at any moment leaves nothing that the next one takes for the user's.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePath

from quadmix.errors import QuadmixError
from quadmix.io.record import UNREADABLE, Checksum, Entry, checksum, infer_entries
from quadmix.io.storage import naming_full_disk, read_json, remove_tree, sync_folder, write_json

RECORD, _VERSION = ".quadmix-outputs", 1
_STAGE = ".quadmix-stage"


def read_outputs(folder: Path) -> dict[str, Entry]:
    """The outputs in a folder, by kind, with the files that are still there. Summaries add to what the record says."""
    outputs = infer_entries(folder)
    check_version(folder / RECORD, _VERSION)
    with suppress(*UNREADABLE):
        for kind, stored in read_json(folder / RECORD)["outputs"].items():
            inferred, outputs[kind] = outputs.get(kind, Entry({})), Entry(**stored)
            for name, checksums in inferred.files.items():
                known = outputs[kind].files.setdefault(name, [])
                known += [other for other in checksums if other not in known]
    for entry in outputs.values():
        entry.files = {name: known for name, known in entry.files.items() if _is_file_in(folder, name)}
    return {kind: entry for kind, entry in outputs.items() if entry.files}


def check_version(path: Path, version: int, key: str = "version") -> None:
    """Refuse a JSON file of a later format. One that is absent or damaged passes."""
    try:
        newer = read_json(path)[key] > version
    except UNREADABLE:
        return
    if newer:
        raise QuadmixError(f"{path} was written by a newer quadmix. Upgrade quadmix.")


def staged(stage: Path, name: str) -> Path:
    """Where a file waits to be published. A stage has no subfolders."""
    return stage / name.replace("/", ".")


def _is_file_in(folder: Path, name: str) -> bool:
    """A record may have come with a download, so a name that leads out of the folder is ignored."""
    return not PurePath(name).anchor and ".." not in PurePath(name).parts and (folder / name).is_file()


@dataclass(frozen=True)
class Output:
    """One kind of output in a folder. Whoever writes it must hold the folder with `storage.locked`."""

    folder: Path
    kind: str

    def files(self) -> dict[str, list[Checksum]]:
        return read_outputs(self.folder).get(self.kind, Entry({})).files

    def may_replace(self, name: str) -> bool:
        return self._is_ours(name, self.files()) or not (self.folder / name).exists()

    def check(self, *names: str) -> None:
        """Refuse to go on if a file of the user's has one of these names."""
        files = self.files()
        for name in names:
            if (self.folder / name).exists() and not self._is_ours(name, files):
                raise QuadmixError(
                    f"{self.folder / name} was not written by quadmix, or has been changed. "
                    "Move it, or choose another output folder."
                )

    def adopt(self, name: str) -> None:
        """Allow a file to be replaced, as it is now."""
        self._record(self.files() | {name: [checksum(self.folder / name)]})

    @contextmanager
    def staging(self) -> Iterator[Path]:
        """A hidden folder for new files that are quick to write again."""
        remove_tree(stage := self.folder / _STAGE)
        try:
            with naming_full_disk(self.folder):
                stage.mkdir()
                yield stage
        finally:
            remove_tree(stage)

    def publish(self, stage: Path, checked: Mapping[str, int | None], whole: bool = False) -> None:
        """Move files from `stage` into the folder. `checked` has their names, and the `length` for each `checksum`.

        If they are the `whole` output, its other files are removed. The last name is then the summary, which goes first
        and comes back last, so that an output with a summary is complete.
        """
        self.check(*checked)
        old, new = self.files(), {name: [checksum(staged(stage, name), length)] for name, length in checked.items()}
        *names, last = new
        # Recorded before anything is removed, so that a full disk leaves the old output whole.
        self._record(old | {name: old.get(name, []) + new[name] for name in new}, unfinished=whole)
        if whole:
            (self.folder / last).unlink(missing_ok=True)
            sync_folder(self.folder)
            for name in old:
                if self._is_ours(name, old):
                    (self.folder / name).unlink()
            for subfolder in {(self.folder / name).parent for name in old} - {self.folder}:
                with suppress(OSError):  # it stays if it holds anything else
                    subfolder.rmdir()
        for name in names if whole else new:
            (self.folder / name).parent.mkdir(exist_ok=True)
            staged(stage, name).replace(self.folder / name)
        for folder in {(self.folder / name).parent for name in new}:
            sync_folder(folder)
        self._record(new if whole else old | new)
        if whole:
            staged(stage, last).replace(self.folder / last)
            sync_folder(self.folder)

    def _is_ours(self, name: str, files: Mapping[str, list[Checksum]]) -> bool:
        if name not in files or not (path := self.folder / name).is_file():
            return False
        if any(checksum(path, known["length"]) == known for known in files[name]):
            return True
        with path.open("rb") as file:  # a machine that stops may leave a file empty, or full of zeros
            return not file.read(1 << 16).strip(b"\0")

    def _record(self, files: dict[str, list[Checksum]], unfinished: bool = False) -> None:
        outputs = read_outputs(self.folder) | {self.kind: Entry(dict(sorted(files.items())), unfinished)}
        write_json(self.folder / RECORD, {"version": _VERSION, "outputs": dict(sorted(outputs.items()))})
        sync_folder(self.folder)
