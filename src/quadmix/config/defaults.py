"""Defaults that both the command line and the library show. Importing this costs nothing."""

TOKENIZER = "EleutherAI/pythia-70m"  # GPT-NeoX-20B's tokenizer
BLOCK_SIZE = 2048
MAX_REPEATS = 4.0
MAX_REGRESSION = 0.1  # nats
DOMAINS = 10  # clusters that `annotate` finds
MANIFEST = "_manifest.json"  # of a dataset; Arrow, Spark and the corpus reader pass over names that begin with _
