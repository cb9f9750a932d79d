"""Invented documents in Essential-Web's layout, for a loopback Hub."""

import numpy as np

from tests.corpus.samples import documents, save

CODES = ["005.1", "510", "746.92", "920", "-1", "430", None, ""]
DOMAINS = ["Computers_and_Electronics", "Mathematics", "Arts_and_Entertainment", "People_and_Society"]
SCORES = ["dclm", "fineweb_edu_approx", "english", "eai_general_math", "eai_open_web_math", "eai_web_code"]


def publish(hub, crawls=3, files=3, rows=80):
    """Half the documents have no usable code, and a tenth no scores."""
    for shard in range(crawls * files):
        random = np.random.default_rng(shard)
        table = [
            {
                "id": int(random.integers(2**62)),
                "text": row["text"],
                "eai_taxonomy": {"free_decimal_correspondence": {"primary": {"code": CODES[number % len(CODES)]}}},
                "quality_signals": {
                    "fasttext": dict(zip(SCORES, random.random(6), strict=True)) if number % 10 else None
                },
            }
            for number, row in enumerate(documents(rows, shard))
        ]
        name = f"data/crawl=CC-MAIN-2024-{38 + shard // files}/train-{shard % files:05}-of-{files:05}.parquet"
        save(hub.root / "EssentialAI/essential-web-v1.0" / name, table, row_group_size=50)
    hub.add("EssentialAI/essential-web-v1.0", "README.md", b"A card")
