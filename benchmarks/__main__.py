"""Time the product beside plain baselines: `python -m benchmarks [TOPIC ...]`."""

import argparse
import os
import tempfile
from importlib import import_module
from pathlib import Path

TOPICS = sorted(path.stem for path in Path(__file__).parent.glob("[a-z]*.py") if path.stem not in ("harness", "limit"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("topics", nargs="*", help=f"any of {', '.join(TOPICS)} (default: all), or studies.NAME")
    parser.add_argument("--data", type=Path, default=Path("../shared/data"), help="holds corpus/, eval_bundle/, …")
    parser.add_argument("--keep", type=Path, help="keep the studies' proxies in this folder, so that they can resume")
    arguments = parser.parse_args()
    print("| Work | Measured | Baseline | Ratio | Note |\n|---|---|---|---|---|")
    for topic in arguments.topics or TOPICS:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["QUADMIX_CACHE"] = str(Path(scratch, "cache"))
            folder = arguments.keep.resolve() if arguments.keep and topic.startswith("studies.") else Path(scratch)
            for row in import_module(f"benchmarks.{topic}").measure(arguments.data.resolve(), folder):
                against = "| |" if row.baseline is None else f"| {row.baseline:.5g} {row.unit} | {row.ratio:.3g}×"
                print(f"| {row.work} | {row.value:.5g} {row.unit} {against} | {row.note} |", flush=True)


if __name__ == "__main__":
    main()
