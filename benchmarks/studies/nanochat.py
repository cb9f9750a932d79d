"""What nanochat's loader trains on, from whole documents and from `--format nanochat`."""

from collections import Counter
from pathlib import Path

import pyarrow.parquet as pq

import quadmix
from benchmarks.harness import Row
from benchmarks.plain.nanochat import ROW_TOKENS, pack, train_tokenizer
from quadmix.recipe.recipe import Recipe

_EPOCHS = 3  # the first only fills the loader's buffer with what it cannot place, as a long training run does


def measure(data: Path, scratch: Path) -> list[Row]:
    def read(name: str, **options: object) -> tuple[dict, list[str]]:
        result = quadmix.sample(data / "corpus", recipe=recipe, domain="source", output=scratch / name, **options)
        return result, pq.read_table(result["path"], columns=["text"])["text"].to_pylist()

    domains = sorted(set(pq.read_table(data / "corpus", columns=["source"])["source"].to_pylist()))
    recipe = Recipe(domains, (), 0, 0, 0, 0, 1)
    (manifest, whole), (_, pieces) = read("whole"), read("pieces", format="nanochat")
    apart = read("apart", format="nanochat", by_domain=True)[0]
    domain_of = dict(zip(whole, pq.read_table(manifest["path"])["source"].to_pylist(), strict=True))
    for name, part in apart["blend"]["domains"].items():
        domain_of |= dict.fromkeys(pq.read_table(scratch / "apart" / part["folder"])["text"].to_pylist(), name)
    tokenizer, rows = train_tokenizer(text[:10_000] for text in pieces[::4]), []
    promised = Counter({name: row["tokens_after"] for name, row in manifest["domains"].items()})
    for name, texts in (("whole documents", whole), ("`--format nanochat`", pieces)):
        lengths = [
            len(encoded) for n in range(0, len(texts), 999) for encoded in tokenizer.encode_batch(texts[n:][:999])
        ]
        documents = [(length, domain_of[text]) for length, text in zip(lengths, texts, strict=True)]
        (trained, cropped), written = pack(documents * _EPOCHS, len(documents)), Counter[str]()
        for length, domain in documents:
            written[domain] += length
        # The manifest counts with another tokenizer, so each domain's tokens are converted to that one's.
        converted = Counter({domain: trained[domain] * promised[domain] / written[domain] for domain in domains})
        lost, too_long = cropped.total() / (cropped + trained).total(), sum(length >= ROW_TOKENS for length in lengths)
        note = f"{too_long:,} of {len(texts):,} texts are longer than a row"
        rows.append(Row(f"Tokens cropped, {name}", 100 * lost, "%", note=note))
        for unit, counts in (("the manifest's", converted), ("nanochat's", trained)):
            errors = {key: counts[key] / counts.total() - promised[key] / promised.total() for key in domains}
            worst = max(errors, key=lambda key: abs(errors[key]))
            rows.append(Row(f"Largest error of a share, in {unit} tokens", 100 * errors[worst], "points", note=worst))
    return rows
