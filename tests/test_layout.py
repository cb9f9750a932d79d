import re
import subprocess
import sys
from pathlib import Path

SOURCE = Path(__file__).parents[1] / "src" / "quadmix"
# As in docs/architecture.md. A module imports only from its own stage and earlier ones. `errors` is part of `base`.
STAGES = """base config results io tokenizer execution overlap valset corpus recipe selection dataset annotators proxy
evaluate trainer search mixtures reporting experiment api cli"""


def test_imports_follow_the_pipeline():
    order = {stage: number for number, stage in enumerate(STAGES.split())} | {"errors": 0}
    paths = set(SOURCE.rglob("*.py")) - {SOURCE / "__init__.py", SOURCE / "__main__.py"}
    stages = {path: path.relative_to(SOURCE).parts[0].removesuffix(".py") for path in paths}
    assert set(order) == set(stages.values())
    for path, own in stages.items():
        imported = re.findall(r"(?m)^\s*(?:from|import) quadmix\.(\w+)", path.read_text(encoding="utf-8"))
        assert not [stage for stage in imported if order[stage] > order[own]], path


def test_help_loads_no_numerical_library():
    code = "import sys, quadmix.cli; print(*{'numpy', 'pyarrow', 'torch'} & sys.modules.keys())"
    assert not subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout.strip()
