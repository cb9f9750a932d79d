import subprocess
import sys
from pathlib import Path

from benchmarks import gpu
from quadmix.config.presets import Shape


def test_the_gpu_benchmark_runs_on_a_cpu(monkeypatch):
    monkeypatch.setattr(gpu, "matrix_rate", lambda *_: 1e12)
    shape = Shape(layers=1, width=16, heads=2, mlp_width=16, context=32, vocabulary=300)
    *gaps, sampled, _, exact = (
        *gpu.agreement("cpu", shape),
        *gpu.speed("cpu", shape, 8000, 20, compile=lambda code: code),
    )
    assert len(gaps) == 3 and all(gap.value < 0.02 for gap in gaps)
    assert sampled.baseline == exact.baseline > 0


def test_the_gpu_benchmark_needs_none_of_the_products_other_packages():
    absent = ["awkward", "gigatoken", "ijson", "lightgbm", "loky", "msgspec", "orjson", "platformdirs", "pyarrow"]
    code = f"import sys; sys.modules.update(dict.fromkeys({absent})); import benchmarks.gpu"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[2])
