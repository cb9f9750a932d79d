import pytest

from quadmix.recipe import streaming


@pytest.fixture(params=["in memory", "in passes"])
def either_path(request, monkeypatch):
    """Runs a test with the corpus sorted in memory, and again as if it were too large for that."""
    if request.param == "in passes":
        monkeypatch.setattr(streaming, "EXACT_DOCUMENTS", 0)
