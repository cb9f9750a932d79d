import shutil
import subprocess
import sys
from pathlib import Path


def test_an_unexpected_skip_fails_and_an_expected_one_is_listed(tmp_path):
    shutil.copy(Path(__file__).with_name("conftest.py"), tmp_path)
    test = "import pytest\ndef test_a(): pytest.skip('needs a GPU')\ndef test_b(): pytest.importorskip('absent')\n"
    (tmp_path / "test_some.py").write_text(test)
    line = [sys.executable, "-m", "pytest", "--strict-skips", "-rfs", "--disable-plugin-autoload"]
    printed = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True).stdout
    assert "1 failed, 1 skipped" in printed and "FAILED test_some.py::test_b" in printed and "needs a GPU" in printed
