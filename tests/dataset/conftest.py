import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import quadmix
from quadmix.dataset import shuffle
from quadmix.recipe.recipe import Recipe, save_recipe

DOMAINS = ("books", "code", "web")


@pytest.fixture(scope="session")
def documents():
    """3,000 documents, domain by domain, with a nested score, a 0–5 score and nulls."""
    random = np.random.default_rng(0)
    words = np.array(
        ["the", "of", "rain", "river", "stone", "é", "你", "🙂", "def", "return", "if\n", "market", "quiet", "seven"]
    )
    return pa.table(
        {
            "id": np.arange(3000),
            "text": [f"No. {n}: " + " ".join(random.choice(words, random.integers(5, 120))) for n in range(3000)],
            "source": np.repeat(DOMAINS, [300, 700, 2000]),
            "edu": pa.array(random.integers(0, 6, 3000), mask=random.random(3000) < 0.1),
            "meta": [{"ppl": random.random(), "tags": ["a"] * (n % 3)} for n in range(3000)],
        }
    )


@pytest.fixture(scope="session")
def corpus(documents, tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    for number in range(5):
        pq.write_table(documents.slice(600 * number, 600), folder / f"{number}.parquet", row_group_size=250)
    return folder


@pytest.fixture(scope="session")
def recipe(tmp_path_factory):
    path = tmp_path_factory.mktemp("recipe") / "recipe.json"
    columns = {"domain": "source", "quality": {"edu": "edu", "ppl": "meta.ppl:low"}}
    save_recipe(Recipe(DOMAINS, ("edu", "ppl"), [2, 1], 20, [0.9, 0.3, 0.2], [1.9, 1, 0], 0.02, columns=columns), path)
    return path


@pytest.fixture
def sample(corpus, recipe, tmp_path):
    """`quadmix.sample`, on the corpus and the recipe above unless told otherwise."""

    def run(output="out", corpus=corpus, **options):
        return quadmix.sample(corpus, output=tmp_path / output, **({"recipe": recipe, "workers": 1} | options))

    return run


@pytest.fixture
def many_shards(monkeypatch):
    """Makes a small output span many chunks, buckets and shards."""
    monkeypatch.setattr(shuffle, "BUFFER_BYTES", 20_000)
    monkeypatch.setattr(shuffle, "SHARD_BYTES", 100_000)
    monkeypatch.setattr(shuffle, "_SLICE_BYTES", 1)
