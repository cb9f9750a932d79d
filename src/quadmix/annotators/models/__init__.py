"""Annotators that run a model. A new kind is a module with `FILES`, `USES_GPU` and `load`, and a line in `KINDS`."""

KINDS = {
    "classifier": "quadmix.annotators.models.classifier",
    "fasttext": "quadmix.annotators.models.fasttext",
    "askllm": "quadmix.annotators.models.askllm",
}

NICKNAMES = {
    "fineweb-edu": "classifier:HuggingFaceFW/fineweb-edu-classifier",
    "dclm": "fasttext:mlfoundations/fasttext-oh-eli5/openhermes_reddit_eli5_vs_rw_v2_bigram_200k_train.bin#hq",
    "nvidia": "classifier:nvidia/domain-classifier",
}
