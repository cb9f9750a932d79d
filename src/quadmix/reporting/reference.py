"""The arm that a verdict's table and chart measure the others against."""

from typing import Any


def reference_of(verdict: dict[str, Any]) -> tuple[str, dict[str, dict[str, float]]]:
    """The arm that was written, and its gain over each other. A run of an earlier release judged the recommendation."""
    if "comparisons" in verdict:
        return verdict["chosen"], verdict["comparisons"]
    return "recommended", {name: arm for name, arm in verdict["arms"].items() if "gain" in arm}
