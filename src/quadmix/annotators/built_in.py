"""The annotators that need no model. A new one is a module here with an `annotator`, and its name in `BUILT_IN`."""

from importlib import import_module

from quadmix.annotators.annotator import Annotator, BuiltInOptions

BUILT_IN = ("clusters", "statistics", "similarity")  # in the order of their columns


def built_in_annotators(wanted: BuiltInOptions) -> list[Annotator]:
    offered = (import_module(f"quadmix.annotators.{name}").annotator(wanted) for name in BUILT_IN)
    return [annotator for annotator in offered if annotator is not None]
