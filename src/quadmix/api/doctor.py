"""`quadmix doctor`: whether this machine can run quadmix, and how fast. Models run in a worker, as they do in a run."""

import platform
import shutil
import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from typing import Any

from quadmix.base.messages import reason
from quadmix.base.progress import log
from quadmix.config.commands import DoctorConfig
from quadmix.config.model import command
from quadmix.config.presets import preset
from quadmix.errors import QuadmixError
from quadmix.execution import Executor, open_executor
from quadmix.execution.device import describe_gpus, pick_device
from quadmix.io.storage import cache_dir
from quadmix.results import DoctorResult
from quadmix.tokenizer import load_tokenizer

# The proxy to time, and its tokens, which set the size of a step.
_TIMED = {"cpu": ("tiny", 500_000), "cuda": ("1m", 1_000_000_000)}


@command(DoctorConfig)
def doctor(config: DoctorConfig) -> DoctorResult:
    """What each check found. If any fails, the others still run, and the error lists them all."""
    versions = ", ".join(f"{name} {version(name)}" for name in ("quadmix", "torch", "numba"))
    result = DoctorResult(checks={"Versions": f"{versions}, Python {platform.python_version()}"})
    faults: dict[str, str] = {}

    def check(name: str, work: Callable[[], str]) -> bool:
        log.info("Checking: %s", name.lower())
        try:
            result["checks"][name] = work()
        except Exception as error:  # whatever breaks is a finding
            faults[name] = str(error) if isinstance(error, QuadmixError) else reason(error)
        return name not in faults

    check("Cache", _cache)
    check("Tokenizer", partial(_tokenizer, config.tokenizer))
    with open_executor() as executor:
        if check("Device", partial(_device, config.device, executor, result)):
            for name, work in (("Agreement", _agreement), ("Speed", _speed)):
                check(name, partial(work, executor, result))
    if faults:
        lines = [f"  {name}: {text}" for name, text in result["checks"].items()]
        lines += [f"  {name} FAILED: {text}" for name, text in faults.items()]
        raise QuadmixError("\n".join(["This machine is not ready.", *lines]))
    return result


def _cache() -> str:
    try:
        (folder := cache_dir()).mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(b"0")
    except OSError as error:
        raise QuadmixError(
            f"{cache_dir()} cannot be written ({reason(error)}). Set QUADMIX_CACHE to another folder."
        ) from None
    return f"{folder}, with {shutil.disk_usage(folder).free / 1e9:,.1f} GB free"


def _tokenizer(name: str) -> str:
    tokenizer = load_tokenizer(name)
    if not len(tokenizer.encode(["A short text."])[0]):
        raise QuadmixError(f"{name} turns plain text into no tokens. Give another --tokenizer.")
    return f"{name}, with {tokenizer.vocab_size:,} tokens"


def _device(name: str, executor: Executor, result: DoctorResult) -> str:
    result["device"] = device = pick_device(name)
    result["at_once"] = executor.slots(device)
    return describe_gpus() if device == "cuda" else f"CPU, {platform.machine()}, with {result.at_once} cores to use"


def _agreement(executor: Executor, result: DoctorResult) -> str:
    from quadmix.evaluate.check import compare_with_cpu

    devices = [result.device] * (result.at_once if result.device == "cuda" else 1)
    found = list(executor.map_models(compare_with_cpu, devices, result.device))
    result["gaps"] = gaps = {kind: max(each[kind] for each in found) for kind in found[0]}
    return (
        f"training within {gaps['training']:.0e} nats of plain PyTorch on the CPU, scoring within {gaps['scoring']:.0e}"
    )


def _speed(executor: Executor, result: DoctorResult) -> str:
    (found,) = executor.map_models(_measure, [result.device], result.device)
    result.update(found)
    names = {"graphs": "CUDA graphs", "compiled": "torch.compile"}
    used = "".join(f", {'with' if on else 'without'} {names[kind]}" for kind, on in result.speedups.items())
    return (
        f"one {result.proxy} proxy trains on {result.training_rate:,.0f} tokens/s in {result.precision}{used}, "
        f"and scores {result.scoring_rate:,.0f} tokens/s"
    )


def _measure(device: str) -> dict[str, Any]:
    from quadmix.evaluate.check import as_valset
    from quadmix.evaluate.llama import token_losses
    from quadmix.proxy.arithmetic import training_dtype
    from quadmix.proxy.check import usable_speedups
    from quadmix.proxy.model import Llama
    from quadmix.proxy.train import made_up_rows, time_training

    name, tokens = _TIMED[device]
    shape, training = preset(name)
    speedups = usable_speedups(shape, training, tokens, device)
    model, valset = Llama(shape), as_valset(made_up_rows(shape, 32))
    token_losses(model, as_valset(made_up_rows(shape, 3)), device)
    start = time.perf_counter()
    scored = len(token_losses(model, valset, device))
    return {
        "proxy": name,
        "precision": str(training_dtype(device)).removeprefix("torch."),
        "speedups": speedups._asdict() if device == "cuda" else {},
        "scoring_rate": scored / (time.perf_counter() - start),
        "training_rate": tokens / time_training(shape, training, tokens, device, speedups),
    }
