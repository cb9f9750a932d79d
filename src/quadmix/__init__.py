"""Pick the data a language model is pretrained on."""

from importlib import import_module
from typing import TYPE_CHECKING

from quadmix.base.hub_timeouts import bound_hub_timeouts
from quadmix.base.kernel_cache import ensure_kernel_cache
from quadmix.errors import QuadmixError as QuadmixError

bound_hub_timeouts()
ensure_kernel_cache()

if TYPE_CHECKING:
    from quadmix.api.annotate import annotate as annotate
    from quadmix.api.compare import compare as compare
    from quadmix.api.demo import demo as demo
    from quadmix.api.doctor import doctor as doctor
    from quadmix.api.eval import eval as eval
    from quadmix.api.fit import fit as fit
    from quadmix.api.inspect import inspect as inspect
    from quadmix.api.report import report as report
    from quadmix.api.run import rescore as rescore
    from quadmix.api.run import run as run
    from quadmix.api.sample import sample as sample
    from quadmix.api.score import score as score
    from quadmix.api.valset import build_valset as build_valset
    from quadmix.api.valset import valset_info as valset_info
else:  # imported on first use, so that `--help` and commands that train nothing start fast
    _MODULES = {name: name for name in ("annotate", "demo", "fit", "inspect", "report", "run", "sample", "score")}
    _MODULES |= {"compare": "compare", "doctor": "doctor", "eval": "eval"}
    _MODULES |= {"rescore": "run", "build_valset": "valset", "valset_info": "valset"}
    __all__ = ["QuadmixError", *_MODULES]

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'quadmix' has no attribute {name!r}")
        from quadmix.api import taking_tables

        return taking_tables(getattr(import_module(f"quadmix.api.{_MODULES[name]}"), name))

    def __dir__() -> list[str]:
        return __all__
