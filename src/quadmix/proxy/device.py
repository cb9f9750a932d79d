"""Which device trains and scores."""

from quadmix.errors import QuadmixError


def pick_device(name: str) -> str:
    """ "cpu" or "cuda"; "auto" is CUDA where there is a GPU."""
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
