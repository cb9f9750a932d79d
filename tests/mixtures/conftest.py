import numpy as np
import pytest

from tests.mixtures.samples import planted, save


@pytest.fixture
def tables(tmp_path):
    def tables(runs=40, shares=None, losses=None, domains=("web", "books", "code"), tasks=("prose", "python")):
        shares = np.random.default_rng(0).dirichlet(np.ones(3), runs) if shares is None else shares
        losses = planted(shares[:, :3]) if losses is None else losses
        ids = [f"r{run}" for run in range(len(shares))]
        return (
            save(tmp_path / "m.csv", ["run", *domains], ids, shares),
            save(tmp_path / "l.csv", ["run", *tasks], ids[::-1], losses[::-1]),
        )

    return tables
