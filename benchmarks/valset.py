"""Building validation sets, and scoring an outside model on one."""

from itertools import pairwise
from pathlib import Path

import numpy as np
from transformers import AutoModelForCausalLM

from benchmarks.harness import Row, command, python, seconds
from benchmarks.plain import valset as plain
from quadmix.config import defaults
from quadmix.evaluate.huggingface import OutsideModel
from quadmix.tokenizer import load_tokenizer
from quadmix.valset.load import load_valset
from quadmix.valset.losses import document_losses

_CHAT_COPIES = 50  # about 200 MB
_MODEL = "EleutherAI/pythia-70m"


def measure(data: Path, scratch: Path) -> list[Row]:
    return [*_core(data, scratch), *_chats(data, scratch), _outside_model(data)]


def _core(data: Path, scratch: Path) -> list[Row]:
    build = ("valset", "build", "core", "--eval-bundle", data / "eval_bundle", "--output-dir", scratch)
    wall, peak = command(*build)
    again, _ = command(*build)
    plain_wall, plain_peak = _plain("build_core", data / "eval_bundle", scratch / "plain.pt")
    size, plain_size = ((scratch / name).stat().st_size / 1e6 for name in ("core_22tasks.valset", "plain.pt"))
    note = "baseline: tokenizers, padded tensors, torch.save"
    return [
        Row("Build the CORE set", wall, "s", plain_wall, note),
        Row("Build the CORE set, peak memory", peak, "MB", plain_peak),
        Row("The CORE set's file", size, "MB", plain_size),
        Row("Build the CORE set from the cache", again, "s"),
    ]


def _chats(data: Path, scratch: Path) -> list[Row]:
    lines = (data / "chat" / "gpteacher_sharegpt.jsonl").read_bytes().splitlines()
    file = scratch / "chats.json"
    file.write_bytes(b"[" + b",\n".join(lines * _CHAT_COPIES) + b"]")
    wall, peak = command("valset", "build", "openhermes", "--input", file, "--val-source", "local", "-o", scratch)
    plain_wall, plain_peak = _plain("build_openhermes", file, scratch / "plain.pt")
    work = f"Build openhermes from a {file.stat().st_size / 1e6:.0f} MB JSON array"
    return [
        Row(work, wall, "s", plain_wall, "baseline: json.loads of the whole file"),
        Row(f"{work}, peak memory", peak, "MB", plain_peak),
    ]


def _outside_model(data: Path) -> Row:
    core = load_valset("core", eval_bundle=data / "eval_bundle")
    # Whole passages, so that the sample shares prefixes as the set does.
    sample = core.take(np.flatnonzero(core.passage % 200 == 0))
    documents = [(sample.tokens[a:b].tolist(), sample.scored[a:b].tolist()) for a, b in pairwise(sample.offsets)]
    ours, theirs = OutsideModel(_MODEL), AutoModelForCausalLM.from_pretrained(_MODEL, dtype="float32")
    ours.token_losses(sample.take(np.arange(2)))  # compiles the prefix tree
    found, expected = [], []
    wall = seconds(lambda: found.extend(document_losses(sample, ours.token_losses(sample))))
    plain_wall = seconds(lambda: expected.extend(plain.document_losses(theirs, documents)))
    note = (
        f"baseline: a transformers loop without padding; losses differ by {abs(np.mean(found) - np.mean(expected)):.0e}"
    )
    return Row(f"Score {_MODEL} on {len(sample)} CORE documents", wall, "s", plain_wall, note)


def _plain(function: str, source: Path, output: Path) -> tuple[float, float]:
    """Wall seconds and peak MB of a plain builder in a fresh process, as `command` gives them for the product."""
    script = f"import pathlib, sys, benchmarks.plain.valset as v; v.{function}(*map(pathlib.Path, sys.argv[1:]))"
    return python("-c", script, source, load_tokenizer(defaults.TOKENIZER).path, output)
