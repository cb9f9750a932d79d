"""Output formats. A new one is a module here with a `FORMAT`, and its name in `config.options.FORMATS`."""

from importlib import import_module

from quadmix.dataset.formats.format import Format


def find_format(name: str) -> Format:
    return import_module(f"{__name__}.{name}").FORMAT
