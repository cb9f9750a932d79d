"""Which device trains and scores."""

import re
from contextlib import suppress

from quadmix.errors import QuadmixError
from quadmix.execution import Executor


def pick_device(name: str) -> str:
    """Returns cpu or cuda. `auto` is CUDA where this machine has a GPU."""
    if name not in ("auto", "cpu", "cuda"):
        raise QuadmixError(f"{name!r} is not a device. Give --device auto, cpu or cuda.")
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
    if name == "cuda":
        raise QuadmixError("PyTorch sees no CUDA device here. Check the driver, or give --device cpu.")
    return "cpu"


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
