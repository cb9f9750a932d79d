import os
import subprocess
import sys

import pytest

from tests.hub import serve_hub


@pytest.mark.parametrize("first", ["", "import huggingface_hub.constants;"])
def test_a_timeout_of_years_still_reaches_the_hub(tmp_path, first):
    code = f"{first}from quadmix.io.hub import HubFiles; print(HubFiles().info('hf://datasets/me/set/a.txt')['size'])"
    with serve_hub(tmp_path / "hub") as hub:
        hub.add("me/set", "a.txt", b"four")
        env = os.environ | hub.env | {"HF_HUB_ETAG_TIMEOUT": "1500000000"}
        assert subprocess.check_output([sys.executable, "-c", code], env=env, text=True) == "4\n"
