"""Which device trains and scores."""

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
