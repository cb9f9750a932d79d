import re
import subprocess
import sys
from pathlib import Path

SOURCE = Path(__file__).parents[1] / "src" / "quadmix"
# As in docs/architecture.md. A stage imports only earlier ones, and the modules at the top, which import no stage.
STAGES = """base config results io execution overlap valset corpus recipe selection dataset annotators proxy
evaluate search mixtures reporting experiment api"""


def test_imports_follow_the_pipeline():
    place = {stage: number for number, stage in enumerate(STAGES.split())}
    assert set(place) == {path.parent.name for path in SOURCE.glob("*/__init__.py")}
    for path in set(SOURCE.rglob("*.py")) - {SOURCE / name for name in ("__init__.py", "__main__.py", "cli.py")}:
        own = place.get(path.relative_to(SOURCE).parts[0], -1)
        imported = re.findall(r"(?m)^\s*(?:from|import) quadmix\.(\w+)", path.read_text(encoding="utf-8"))
        assert not [stage for stage in imported if place.get(stage, -1) > own], path


def test_help_loads_no_numerical_library():
    code = "import sys, quadmix.cli; print(*{'numpy', 'pyarrow', 'torch'} & sys.modules.keys())"
    assert not subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout.strip()
