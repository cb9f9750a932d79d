"""Running a pass of training on arrays from the host. On a GPU, one launch of a CUDA graph replaces hundreds."""

from collections.abc import Callable
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def launcher(work: Callable[..., None], graphs: bool, device: str) -> Callable[..., None]:
    """`work(scale, *tensors)` as a function of `scale` and NumPy arrays.

    With `graphs`, `work` must leave its results in tensors that outlive it, and never wait for a value from the device.
    """
    if graphs:
        return _Graphs(work)
    return lambda scale, *arrays: work(scale, *(torch.from_numpy(array).to(device) for array in arrays))


class _Graphs:
    """A graph for each scale and set of shapes. They run one at a time and keep nothing, so they share their memory."""

    def __init__(self, work: Callable[..., None]) -> None:
        self._work = work
        self._recorded: dict[tuple[Any, ...], tuple[torch.cuda.CUDAGraph, list[Tensor]]] = {}
        self._memory = torch.cuda.graph_pool_handle()
        self._side = torch.cuda.Stream()  # the default stream cannot be recorded

    def __call__(self, scale: float, *arrays: NDArray[Any]) -> None:
        key = (scale, *(array.shape for array in arrays))
        pinned = [torch.from_numpy(array).pin_memory() for array in arrays]
        if key in self._recorded:
            graph, inputs = self._recorded[key]
            for target, source in zip(inputs, pinned, strict=True):
                target.copy_(source, non_blocking=True)
            graph.replay()
            return
        # Recording runs nothing, so this pass runs first. That also compiles and warms up all that it calls.
        graph, inputs = torch.cuda.CUDAGraph(), [source.cuda() for source in pinned]
        self._side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._side):
            self._work(scale, *inputs)
        torch.cuda.current_stream().wait_stream(self._side)
        with torch.cuda.graph(graph, pool=self._memory, stream=self._side):
            self._work(scale, *inputs)
        self._recorded[key] = graph, inputs
