import sys

import pytest

from quadmix.errors import QuadmixError
from quadmix.execution import open_executor


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(QuadmixError, match="`ray` extra"), open_executor(ray="127.0.0.1:1"):
        pass
