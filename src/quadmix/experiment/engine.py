"""The one place where a command's options choose the device, the back end that trains proxies, and their evaluator."""

from quadmix.config.commands import RunConfig
from quadmix.execution import Executor
from quadmix.execution.device import choose_device
from quadmix.experiment.trials import Engine


def make_engine(config: RunConfig, executor: Executor) -> Engine:
    return Engine(choose_device(config.device, executor, bool(config.ray)))
