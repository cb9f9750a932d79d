"""A planted law, and tables of its runs."""

import csv
from pathlib import Path

import numpy as np

USEFULNESS = np.array([[3.0, 1, 1], [1, 1, 4]])  # for each loss, of each domain


def planted(shares):
    return 4 - np.log(np.sqrt(shares) @ USEFULNESS.T)


def save(path, header, ids, values):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *([run, *row] for run, row in zip(ids, values.tolist(), strict=True))])
    return path


def load(path):
    return list(csv.reader(Path(path).read_text().splitlines()))
