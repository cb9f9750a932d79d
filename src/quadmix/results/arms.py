"""Readings of a run's verdict that the terminal and the page share. They fill in what older versions did not store."""

from typing import Any

from quadmix.base.sizes import format_size
from quadmix.config.presets import preset

_TOKENS_PER_PARAMETER = 20  # compute-optimal (Hoffmann et al. 2022)


def written_arm(verdict: dict[str, Any]) -> tuple[str, dict[str, dict[str, float]]]:
    """The arm that the others are measured against, and its gain over each. A version 1 run has no comparisons."""
    if "comparisons" in verdict:
        return verdict["chosen"], verdict["comparisons"]
    return "recommended", {name: arm for name, arm in verdict["arms"].items() if "gain" in arm}


def roles_of(verdict: dict[str, Any]) -> dict[str, str]:
    """Each arm's role: searched, given, baseline or untrained."""
    if "selections" in verdict:
        return {name: entry["role"] for name, entry in verdict["selections"].items()}
    return {name: "searched" if name in ("recommended", "best_measured") else "baseline" for name in verdict["arms"]}


def rungs_of(result: dict[str, Any]) -> list[dict[str, Any]]:
    """The sizes of model that were tried. The last is the headline's."""
    verdict, plan = result["verdict"], result["plan"]
    if "rungs" in verdict:
        return verdict["rungs"]
    size = {"tokens": plan["proxy_tokens"], "parameters": preset(plan["verdict_proxy"])[0].body_parameters}
    measured = {"seeds": plan["verdict_seeds"], "arms": verdict["arms"], "comparisons": written_arm(verdict)[1]}
    return [{"proxy": plan["verdict_proxy"], "compute": 1.0, **size, **measured}]


def model_of(result: dict[str, Any], rung: dict[str, Any]) -> str:
    """The models of a rung, in a few words. The size of an external trainer's is not known."""
    tokens = f"{format_size(rung['tokens'])} tokens"
    if base := result.get("base"):
        return f"{base['model']} ({format_size(base['parameters'])} parameters) continued on {tokens}"
    if trainer := result["plan"].get("trainer"):
        return f"models that {trainer['name']} trained on {tokens}"
    return f"{format_size(rung['parameters'])}-parameter models trained on {tokens}"


def is_first_look(rung: dict[str, Any], by_trainer: bool) -> bool:
    """Whether a rung's models are smaller than the preset `1m`, or read too few tokens to train that.

    The size of a trainer's models is not known.
    """
    least = preset("1m")[0].body_parameters
    return rung["tokens"] < _TOKENS_PER_PARAMETER * least or (rung["parameters"] < least and not by_trainer)


def share_ranges(result: dict[str, Any]) -> dict[str, dict[str, float]]:
    """They are the recommendation's, so a dataset of another arm has none."""
    return result.get("search", {}).get("share_ranges", {}) if result["verdict"]["chosen"] == "recommended" else {}


def shares_by_domain(verdict: dict[str, Any]) -> tuple[list[str], list[tuple[str, list[float]]]]:
    """The chosen arm, the user's and random; and each domain with its share in them, largest first."""
    given = [name for name, role in roles_of(verdict).items() if role == "given"]
    names = list(dict.fromkeys([verdict["chosen"], *given, "random"]))
    shares = [verdict["selections"][name]["shares"] for name in names]
    rows = [(domain, [own[domain] for own in shares]) for domain in shares[0]]
    return names, sorted(rows, key=lambda row: -max(row[1]))


def held_back_by(result: dict[str, Any]) -> list[str]:
    """What --max-regression held the search back on."""
    record = result.get("search", {}).get("max_regression") or {}
    bounded = [("general text", record.get("general")), *record.get("categories", {}).items()]
    return [name for name, entry in bounded if entry and entry["binding"]]
