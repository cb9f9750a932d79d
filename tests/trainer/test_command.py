import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from quadmix.config.commands import RunConfig, SampleConfig
from quadmix.errors import QuadmixError
from quadmix.execution import local
from quadmix.trainer import supervisor
from quadmix.trainer.command import TrainerCommand, log_tail
from tests.trainer.conftest import is_running, wait_until


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def command(given):
    return TrainerCommand.from_words(RunConfig.load({"output": "run", "trainer": given}).trainer)


def script(name, text):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(text)
    Path(name).chmod(0o755)


def test_no_shell_reads_the_words():
    script("show.py", "import json, sys; print(json.dumps(sys.argv[1:]))")
    odd = ["a b", "$(touch made)", "`touch made`; x", "*", "", "é\n'"]
    assert command(f"{sys.executable} show.py 'x y' $HOME").run(odd, Path("log")) is None
    assert json.loads(Path("log").read_text()) == ["x y", "$HOME", *odd] and not Path("made").exists()
    assert command([Path(sys.executable), "x y"]).words == (sys.executable, "x y")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (" ", "is empty"),
        ("sh 'train.sh", "Check its quotes"),
        ("sh a.sh && sh b.sh", "no shell reads it"),
        ("sh a.sh 2>&1", "no shell reads it"),
        ("KEY=hunter2 sh a.sh", "Export that variable"),
        ("train.py", "no executable file"),
    ],
)
def test_a_command_that_cannot_work_is_refused(given, message):
    with pytest.raises(QuadmixError, match=message) as error:
        command(given)
    assert "hunter2" not in str(error.value)


def test_a_command_is_never_taken_from_a_file():
    Path("config.yaml").write_text("trainer: touch made\nrecipe: r.json\noutput: run\n")
    with pytest.raises(QuadmixError, match="never taken from a file"):
        RunConfig.load({"config": "config.yaml"})
    assert RunConfig.load({"config": "config.yaml", "trainer": "sh mine.sh"}).trainer == ["sh", "mine.sh"]
    assert SampleConfig.load({"config": "config.yaml"}).recipe == "r.json"


@pytest.mark.parametrize(
    ("given", "file"),
    [
        ("env sh train.sh", "train.sh"),
        ("./train", "train"),
        ("on-path", "bin/on-path"),
        ("sh --config=conf/model.yaml", "conf/model.yaml"),
        ("env python -m pack.train", "pack/train.py"),
        ("env python -m pack", "pack/__main__.py"),
    ],
)
def test_the_key_follows_the_words_and_the_files_that_they_name(given, file, monkeypatch):
    monkeypatch.setenv("PATH", str(Path("bin").absolute()), prepend=os.pathsep)
    script(file, "one")
    given += " --log train.log " + "x" * 5000
    first = command(given)
    Path("train.log").write_text("written by the command")
    os.utime(file, (0, 0))
    first.check_unchanged()
    assert command(given).key == first.key != command(given + " --depth 4").key
    assert first.name.endswith(Path(file).name) and "log" not in first.name
    script(file, "two")
    assert command(given).key != first.key
    with pytest.raises(QuadmixError, match="has changed"):
        first.check_unchanged()


def test_a_failure_is_described_and_the_log_is_safe_to_show():
    script("fails.sh", r"printf 'a\n\033[31mred\033[0m\n10%%\r90%%\n\377\a\n'; exit 3")
    assert command("sh fails.sh").run([], Path("log")) == "exited with status 3"
    assert log_tail(Path("log")).splitlines()[1:] == ["  a", "  red", "  90%", "  \ufffd\\x07"]
    assert "signal 9" in command("sh -c 'kill -9 $$'").run([], Path("log"))
    script("no_interpreter", "words")
    assert command("./no_interpreter").run([], Path("log")) and "cannot be started" in log_tail(Path("log"))


def test_what_a_finished_command_leaves_running_is_ended():
    assert command("sh -c 'sleep 300 & echo $!'").run([], Path("log")) is None
    wait_until(lambda: not is_running(int(Path("log").read_text())))


# Like torchrun, it starts a rank in a session of its own. Like srun, it must get a signal that it can catch.
WAITS = """
import os, pathlib, signal, subprocess, sys, time
rank = subprocess.Popen(["sleep", "300"], start_new_session=True)
signal.signal(signal.SIGTERM, lambda *_: sys.exit(pathlib.Path("warned").touch()))
pathlib.Path("gpu").write_text(os.environ.get("CUDA_VISIBLE_DEVICES", ""))
print(os.getpid(), rank.pid, flush=True)
time.sleep(300)
"""


def started():
    return wait_until(lambda: Path("log").exists() and list(map(int, Path("log").read_text().split())))


def assert_ended_gently(processes):
    wait_until(lambda: not any(map(is_running, processes if sys.platform == "linux" else processes[:1])))
    assert Path("warned").exists()


def test_ctrl_c_ends_the_command():
    script("waits.py", WAITS)
    main = threading.get_ident()
    threading.Thread(target=lambda: started() and signal.pthread_kill(main, signal.SIGUSR1), daemon=True).start()
    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            command([sys.executable, "waits.py"]).run([], Path("log"))
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert_ended_gently(started())


def test_a_worker_gives_the_command_its_gpu_and_ends_it_when_stopped(monkeypatch):
    monkeypatch.setattr(local, "_gpus", lambda: ["3", "5"])
    script("waits.py", WAITS)
    waits, executor = command([sys.executable, "waits.py"]), local.LocalExecutor(2)
    executor._submit("cuda", 1, lambda log: waits.run([], log), Path("log").absolute())
    try:
        processes = started()
    finally:
        executor.close()
    assert_ended_gently(processes)
    assert Path("gpu").read_text() == "5"


def test_a_command_that_ignores_the_warning_is_killed(monkeypatch):
    monkeypatch.setattr(supervisor, "SECONDS_TO_STOP", 0.2)
    words = ["sh", "-c", "trap '' TERM; echo; sleep 300"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, start_new_session=True) as stubborn:
        stubborn.stdout.readline()
        supervisor._stop(stubborn)
        assert stubborn.wait(60) == -signal.SIGKILL
