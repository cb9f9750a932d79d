"""Choose CPU or CUDA. A GPU that PyTorch cannot use is an error, never a silent fall back to the CPU."""

import os
import re
import subprocess
from collections import Counter
from contextlib import suppress
from pathlib import Path

from quadmix.base.messages import reason
from quadmix.errors import QuadmixError
from quadmix.execution import Executor

_DEVICE_FILES = Path("/dev")
_NO_GPUS = ("", "-1", "NoDevFiles")  # values of CUDA_VISIBLE_DEVICES; the last is Slurm's


def pick_device(name: str) -> str:
    """Returns cpu or cuda. `auto` is CUDA where this machine has a GPU, and an error if PyTorch cannot use it."""
    if name == "cpu":
        return name
    import torch

    if torch.cuda.is_available():
        major, minor = torch.cuda.get_device_capability()
        built = [int(number) for number in re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))]
        if 10 * major + minor < min(built, default=0):
            raise QuadmixError(
                f"This build of PyTorch has no kernels for a {torch.cuda.get_device_name()}. "
                "Install one for an older CUDA, or give --device cpu."
            )
        return "cuda"
    if os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() not in _NO_GPUS and _has_gpu():
        raise QuadmixError(f"This machine has a GPU, but {_why_unusable()}, or give --device cpu.")
    if name == "cuda":
        raise QuadmixError("PyTorch sees no CUDA device here. Check the driver, or give --device cpu.")
    return "cpu"


def describe_gpus() -> str:
    """The cards that PyTorch sees, its CUDA version and the driver's."""
    import torch

    cards = Counter(torch.cuda.get_device_name(number) for number in range(torch.cuda.device_count()))
    driver = _nvidia_smi("--query-gpu=driver_version", "--format=csv,noheader").partition("\n")[0].strip() or "unknown"
    return ", ".join(
        [*(f"{n} × {card}" for card, n in cards.items()), f"CUDA {torch.version.cuda}", f"driver {driver}"]
    )


def _has_gpu() -> bool:
    """Whether this process is given an NVIDIA GPU. A broken driver leaves only device files; Windows has none."""
    import torch

    if torch.cuda.device_count() or any(os.access(file, os.R_OK) for file in _DEVICE_FILES.glob("nvidia[0-9]*")):
        return True
    return "GPU 0" in _nvidia_smi("-L")


def _nvidia_smi(*arguments: str) -> str:
    """Its output, or nothing if it is absent or hangs."""
    try:
        finished = subprocess.run(["nvidia-smi", *arguments], capture_output=True, timeout=30, check=False)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return finished.stdout.decode(errors="replace")


def _why_unusable() -> str:
    """Why PyTorch cannot use the GPU, and the remedy."""
    import torch

    builds = "https://pytorch.org/get-started/locally"
    if torch.version.cuda is None:
        return f"PyTorch {torch.__version__} is built without CUDA. Install a CUDA build from {builds}"
    cause = "it finds no device"
    try:
        torch.cuda.init()
    except RuntimeError as error:
        cause = reason(error)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return (
        f"PyTorch, built for CUDA {torch.version.cuda}, cannot use it ({cause}). "
        + (f"Check CUDA_VISIBLE_DEVICES, which is {visible!r}. " if visible else "")
        + f"Update the NVIDIA driver, install the build for the CUDA version that nvidia-smi shows from {builds}"
    )


def choose_device(name: str, executor: Executor, on_cluster: bool) -> str:
    """On a cluster, its GPUs count and this machine's do not."""
    if not on_cluster or name not in ("auto", "cuda"):
        return pick_device(name)
    if name == "auto":
        with suppress(QuadmixError):
            return choose_device("cuda", executor, on_cluster)
        return "cpu"
    executor.slots(name)
    return name
