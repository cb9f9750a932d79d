# quadmix run --config THIS_FILE -o FOLDER

# Everyday
corpus:
- /example/corpus.parquet
by_folder: false
domain: domain
quality:
- signal
val_set:
- /example/target.jsonl
quick: true
tokens: 2000

# Corpus
skip_bad_shards: false
dedup: exact

# Target
block_size: 2048
objective: documents

# Search
method: guided
proxies: 2

# Proxies
softmax: sampled

# Verdict
verdict_seeds: 3

# Output
tokenizer: /example/tokenizer.json
decontaminate: true
format: parquet
by_domain: false
max_repeats: 4.0

# Machines
seed: 0
device: cpu
