import signal
import subprocess
import sys

import pytest

from benchmarks.studies.kills import kill_and_rerun, write_commands

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="sends signals")

# A thread that cannot be interrupted, and a worker process, each busy for a minute.
BUSY = """
import os, threading, time
from quadmix import cli
from quadmix.execution import local, open_executor
def execute(words):
    threading.Thread(target=time.sleep, args=[60]).start()
    local.run_model_job = lambda function, job: function(job)  # spares importing PyTorch
    with open_executor(1) as executor:
        list(executor.map_models(lambda _: (os.write(1, b"busy\\n"), time.sleep(60)), [0], "cpu"))
cli.execute = execute
cli.main()
"""


@pytest.mark.parametrize("name", ["sample", "annotate"])  # experiment/test_run.py kills a run
def test_a_killed_command_resumes_to_the_same_bytes(tmp_path, name):
    command = write_commands(tmp_path, documents=600)[name]
    (kill,) = kill_and_rerun(command, tmp_path / name, kills=1, seed=0)
    assert kill.same_bytes and not kill.looked_complete and not kill.left_in_cache


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_command_and_its_workers(number):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    script = f"import signal; signal.signal({number:d}, signal.SIG_DFL)\n{BUSY}"  # a background job ignores Ctrl-C
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as process:
        assert process.stdout.readline() == b"busy\n"
        process.send_signal(number)
        errors = process.communicate(timeout=50)[1]  # the pipes close only when every descendant has ended
    assert process.returncode == 128 + number and b"to resume" in errors and b"Traceback" not in errors
