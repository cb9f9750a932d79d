"""Small corpora with planted topics."""

import numpy as np
import pyarrow as pa

from quadmix.annotators.words import Texts

TOPICS = {
    "space": ["planet", "orbit", "comet", "rocket", "galaxy", "lunar", "nebula", "telescope"],
    "food": ["butter", "oven", "flour", "garlic", "simmer", "pepper", "dough", "onion"],
    "law": ["court", "statute", "appeal", "jury", "verdict", "plaintiff", "counsel", "décret"],
}
COMMON = ["the", "of", "and", "with", "is", "a", "in", "that"]


def sentence(random, topic, words):
    return " ".join(random.choice(TOPICS[topic] + COMMON, words)).capitalize() + "."


def documents(count, seed=0):
    """In order of topic, as corpora often are."""
    random = np.random.default_rng(seed)
    topics = sorted(random.choice(list(TOPICS), count).tolist())
    return [
        {"id": f"{seed}-{number}", "text": sentence(random, topic, random.integers(15, 60)), "topic": topic}
        for number, topic in enumerate(topics)
    ]


def batch(texts):
    return Texts(pa.array(["not in the slice", *texts], pa.large_string())[1:])
