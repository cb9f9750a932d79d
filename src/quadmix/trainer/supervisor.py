"""A small program that runs the trainer's command, and ends it when quadmix is gone, even if quadmix was killed.

It reads the command as a line of JSON and prints its exit status. The end of its input means that the worker has died.
The command then gets SIGTERM before SIGKILL, since `srun`, `torchrun` and `docker` pass on only a signal that they can
catch. It imports nothing from quadmix, so that it starts in milliseconds.
"""

import json
import os
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

SECONDS_TO_STOP = 10
_SECONDS_BETWEEN_LOOKS = 0.05


def main() -> None:
    if os.fork():  # a worker is killed with all its descendants, so this must not be one
        os._exit(0)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # workers block and ignore it, and the command would inherit that
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    words = json.loads(sys.stdin.readline())
    try:
        command = subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=sys.stderr, start_new_session=True)
    except OSError as error:
        sys.exit(f"{words[0]} cannot be started: {error.strerror}")
    try:
        while command.poll() is None and not select.select([sys.stdin], [], [], _SECONDS_BETWEEN_LOOKS)[0]:
            pass
    finally:
        _stop(command)
    with suppress(BrokenPipeError):
        os.write(sys.stdout.fileno(), b"%d" % command.wait())


def _stop(command: "subprocess.Popen[bytes]") -> None:
    """End the command and what it started. After a normal exit, that is what it left in the background."""
    groups = {command.pid} | (_groups_below(command.pid) if command.poll() is None else set())
    groups, deadline = _signal(groups, signal.SIGTERM), time.monotonic() + SECONDS_TO_STOP
    while groups and time.monotonic() < deadline:
        time.sleep(_SECONDS_BETWEEN_LOOKS)
        command.poll()  # until it is waited for, it still counts as a member
        groups = _signal(groups, 0)
    _signal(groups, signal.SIGKILL)


def _signal(groups: set[int], number: int) -> set[int]:
    """Returns the process groups that still exist."""
    reached = set()
    for group in groups:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(group, number)
            reached.add(group)
    return reached


def _groups_below(root: int) -> set[int]:
    """The process groups of its descendants, as Linux lists them. `torchrun` gives each rank a group of its own."""
    children: dict[int, list[tuple[int, int]]] = {}
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, ValueError):  # it has ended
            _, parent, group = (process / "stat").read_bytes().rpartition(b")")[2].split()[:3]
            children.setdefault(int(parent), []).append((int(process.name), int(group)))
    found = children.pop(root, [])
    for child, _ in found:
        found.extend(children.pop(child, []))
    return {group for _, group in found}


if __name__ == "__main__":
    main()
