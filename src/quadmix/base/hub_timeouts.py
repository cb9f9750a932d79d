"""A bound on the Hub's timeouts, which users of a slow mirror set to years. httpcore2 2.19 then cannot connect."""

import os
import sys

_LONGEST = 2_000_000  # seconds; epoll takes milliseconds in 31 bits


def bound_hub_timeouts() -> None:
    """huggingface_hub reads them once, on import. Workers inherit them."""
    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        if (given := os.environ.get(name, "")).isdecimal() and int(given) > _LONGEST:
            os.environ[name] = str(_LONGEST)
            if constants := sys.modules.get("huggingface_hub.constants"):
                setattr(constants, name, _LONGEST)
