"""Checks that a GPU trains as it should, by a few steps on made-up text.

CUDA graphs and the compiler are each tried in a process of their own, since a failure can leave CUDA unusable. That
costs a start of PyTorch and one compilation, which the compiler's cache then serves to the proxies.
"""

from contextlib import closing
from dataclasses import replace
from functools import cache, partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from quadmix.base.messages import reason
from quadmix.base.progress import log
from quadmix.config.presets import Shape, Training
from quadmix.errors import QuadmixError
from quadmix.execution import LocalExecutor
from quadmix.proxy.train import ALL_SPEEDUPS, Speedups, batch_rows, made_up_rows, pass_rows, train

PLAIN = Speedups(graphs=False, compiled=False)
Steps = tuple[NDArray[np.float32], dict[str, Tensor]]  # each step's loss, and the optimiser's last state

# Both leave room for bf16's rounding.
_LOSS_GAP = 0.03  # nats
_GRADIENT_GAP = 0.15  # as a share of the norm


def check_agreement(expected: Steps, found: Steps) -> float:
    """The largest difference in loss. Raises if it, or that of any weight's mean gradient, is beyond rounding."""
    if not (gap := float(np.abs(expected[0] - found[0]).max())) <= _LOSS_GAP:
        raise QuadmixError(f"the losses differ by {gap:.2g} nats")
    means = {name: mean.cpu() for name, mean in expected[1].items() if name.endswith(".mean")}
    slight = 0.01 * max(mean.norm() for mean in means.values())  # a gradient this small may be mostly rounding
    for name, mean in means.items():
        if not (found[1][name].cpu() - mean).norm() <= _GRADIENT_GAP * max(mean.norm(), slight):
            raise QuadmixError(f"the gradients of {name.removesuffix('.mean')} differ")
    return gap


def usable_speedups(shape: Shape, training: Training, tokens: int, device: str) -> Speedups:
    """Those with which this GPU trains such a proxy as it does without them. A warning names any that is left out."""
    if device != "cuda":
        return ALL_SPEEDUPS
    full = pass_rows(shape, device)
    rows = min(batch_rows(tokens // shape.context, shape.context, training), 2 * full)
    return _usable(shape, Training(1e-4, rows * shape.context, training.negatives), rows >= full, device)


@cache
def _usable(shape: Shape, training: Training, compiles: bool, device: str) -> Speedups:
    torch.cuda.empty_cache()  # the other process needs the room
    choices = (
        [Speedups(True, True), Speedups(True, False), Speedups(False, True)] if compiles else [Speedups(True, False)]
    )
    faults: list[str] = []
    for chosen in (*choices, PLAIN):
        if chosen == PLAIN or (fault := _in_another_process(shape, training, device, chosen)) is None:
            break
        faults.append(fault)
    if faults:
        lost = ["CUDA graphs"] * (not chosen.graphs) + ["torch.compile"] * (compiles and not chosen.compiled)
        log.warning("Training goes on more slowly without %s, as a check failed: %s.", " and ".join(lost), faults[0])
    return chosen


def _in_another_process(shape: Shape, training: Training, device: str, speedups: Speedups) -> str | None:
    with closing(LocalExecutor(1)) as executor:
        try:
            (fault,) = executor.map_models(partial(_fault, shape, training, device), [speedups], device)
        except QuadmixError:
            return "its process crashed"
    return fault


def _fault(shape: Shape, training: Training, device: str, speedups: Speedups) -> str | None:
    """What goes wrong with `speedups`, if anything does."""
    rows = made_up_rows(shape, 4 * training.min_batch_tokens // shape.context)

    def steps(using: Speedups) -> Steps:
        state: dict[str, Tensor] = {}
        return train(rows, shape, replace(training, decay=False), 0, device, state=state, speedups=using)[1], state

    try:
        check_agreement(steps(PLAIN), steps(speedups))
    except Exception as error:  # the compiler and CUDA raise many types
        return reason(error)
    return None
