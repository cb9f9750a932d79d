from types import SimpleNamespace

import pytest
import torch

from quadmix.errors import QuadmixError
from quadmix.proxy.device import pick_device
from quadmix.proxy.presets import PRESETS
from quadmix.proxy.train import _pass_rows


def test_a_card_that_pytorch_has_no_kernels_for_is_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90", "sm_120", "compute_120"])
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "V100")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (8, 9))
    assert pick_device("auto") == "cuda"
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (7, 0))
    with pytest.raises(QuadmixError, match="no kernels for a V100"):
        pick_device("auto")


@pytest.mark.parametrize(("name", "gigabytes", "rows"), [("1m", 8, 16), ("85m", 80, 16), ("85m", 24, 4)])
def test_a_pass_fits_the_card(monkeypatch, name, gigabytes, rows):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=gigabytes * 10**9))
    assert _pass_rows(PRESETS[name], "cuda") == rows
