"""Optional packages, imported with a message that names the extra."""

from importlib import import_module
from typing import Any

from quadmix.errors import QuadmixError


def import_extra(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except ImportError:
        raise QuadmixError(
            f"This needs {module}. Install quadmix with its `{extra}` extra, on every machine that it runs on."
        ) from None


def import_transformers() -> Any:
    transformers = import_extra("transformers", "models")
    transformers.logging.disable_progress_bar()
    return transformers
