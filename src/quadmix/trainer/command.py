"""The user's command: what tells it from another one, and running it as a list of arguments, with no shell.

Its words may hold secrets. So they stay in memory, and only `name` and `key` are saved or shown.
"""

import hashlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

from quadmix.base.messages import printable
from quadmix.errors import QuadmixError
from quadmix.io.storage import fingerprint

_SHELL_OPERATOR = re.compile(r"&&?|\|\|?|;|<|[12&]?>>?(&[12])?")
_SLURM = {"srun", "sbatch", "salloc"}
_LAUNCHER = re.compile("|".join([*_SLURM, r"python\d*|uv|pixi|conda|torchrun|accelerate|deepspeed|mpirun|bash|docker"]))
# Other files that a command names are logs, which it changes itself, or data and images, which are large.
_CODE_AND_SETTINGS = {".py", ".sh", ".bash", ".sbatch", ".slurm", ".jl", ".yaml", ".yml", ".json", ".jsonnet", ".toml"}
_CODE_AND_SETTINGS |= {".gin", ".cfg", ".conf", ".ini"}
_HASHED_BYTES = 64 << 20
_TAIL_LINES, _TAIL_BYTES = 20, 8000


@dataclass(frozen=True)
class TrainerCommand:
    words: tuple[str, ...] = field(repr=False)
    folder: Path  # it runs here
    digests: dict[Path, str]  # of the scripts and settings that it names

    @classmethod
    def from_words(cls, words: Sequence[str]) -> "TrainerCommand":
        if os.name != "posix":
            raise QuadmixError("--trainer needs Linux or macOS. On Windows, run quadmix under WSL.")
        if operator := next(filter(_SHELL_OPERATOR.fullmatch, words), None):
            raise QuadmixError(f"--trainer has {operator}, but no shell reads it. Put such a command in a script.")
        words = [str(Path(word).expanduser()) if word.startswith("~/") else word for word in words]
        if re.match(r"\w+=", words[0]):
            raise QuadmixError("--trainer starts with NAME=VALUE, but no shell reads it. Export that variable instead.")
        if not shutil.which(words[0]):
            raise QuadmixError(
                f"--trainer starts with {words[0]!r}, which is no executable file and is not on PATH. "
                'Give a whole command, such as "python train.py".'
            )
        return cls(tuple(words), Path.cwd(), {path.absolute(): _digest(path) for path in _named_files(words)})

    @property
    def key(self) -> str:
        return fingerprint(json.dumps(self.words), list(self.digests.values()))

    @property
    def name(self) -> str:
        """The program and the files that it names, without their folders or any other argument."""
        return printable(" ".join(dict.fromkeys(path.name for path in (Path(self.words[0]), *self.digests))))

    @property
    def submits(self) -> bool:
        """Whether it hands the work to Slurm, so that this machine's GPUs do not count."""
        return any(Path(word).name in _SLURM for word in self.words)

    def check_unchanged(self) -> None:
        for path, digest in self.digests.items():
            if path.is_file() and _digest(path) != digest:
                raise QuadmixError(
                    f"{path} has changed since the run started, so its proxies would not compare. Restore it "
                    "to keep the finished ones, or leave it to train them all anew, and run the command again."
                )

    def run(self, arguments: Sequence[str], log: Path, environment: Mapping[str, str] | None = None) -> str | None:
        """Run it with `arguments` added, and wait. Returns how it failed, if it did. All its output goes to `log`."""
        supervisor = [sys.executable, "-I", "-S", str(Path(__file__).with_name("supervisor.py"))]
        log.parent.mkdir(parents=True, exist_ok=True)
        log.unlink(missing_ok=True)  # an earlier attempt that is still stopping keeps the old file
        with (
            log.open("ab") as file,
            subprocess.Popen(
                supervisor,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=file,
                cwd=self.folder,
                env=environment,
                start_new_session=True,
            ) as process,
        ):
            assert process.stdin and process.stdout
            process.stdin.write(json.dumps([*self.words, *arguments]).encode() + b"\n")
            process.stdin.flush()  # and it stays open, as closing it ends the command
            status = process.stdout.read()
        if not status:
            return "did not run to its end"
        if (code := int(status)) < 0:
            return f"was ended by signal {-code} ({signal.strsignal(-code)})"
        return f"exited with status {code}" if code else None


def log_tail(log: Path) -> str:
    """The last lines, as a paragraph of an error. Of a progress bar's line, only the last state is kept."""
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _TAIL_BYTES))
        text = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", file.read().decode(errors="replace")).expandtabs()
    lines = [line.rstrip().rpartition("\r")[2] for line in text.split("\n") if line.strip()][-_TAIL_LINES:]
    return f"The end of {log}:" + "".join(f"\n  {printable(line)}" for line in lines) if lines else f"{log} is empty."


def _named_files(words: Sequence[str]) -> list[Path]:
    """The programs, scripts and settings in a command: as a word, after `NAME=`, or as the module after `-m`."""
    names = [shutil.which(words[0]) or "", *(name for word in words[1:] for name in (word, word.partition("=")[2]))]
    for module in (word.replace(".", "/") for before, word in pairwise(words) if before == "-m"):
        found = (f"{root or '.'}/{module}{end}" for root in (".", *sys.path) for end in (".py", "/__main__.py"))
        names += list(filter(os.path.isfile, found))[:1]
    # Unlike `Path.is_file`, this takes a word of any length.
    files = dict.fromkeys(Path(name) for name in names if os.path.isfile(name))  # noqa: PTH113
    return [path for path in files if path.suffix in _CODE_AND_SETTINGS or _is_own_program(path)]


def _is_own_program(path: Path) -> bool:
    """An upgrade of a launcher or of the system is no new trainer."""
    is_launcher = _LAUNCHER.fullmatch(path.name) or str(path).startswith(("/bin/", "/usr/bin/"))
    return os.access(path, os.X_OK) and not path.suffix and not is_launcher


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return f"{path.stat().st_size}:{hashlib.sha256(file.read(_HASHED_BYTES)).hexdigest()}"
