from types import SimpleNamespace

import pytest
import torch

from quadmix.config.presets import PRESETS
from quadmix.errors import QuadmixError
from quadmix.execution import device
from quadmix.execution.device import pick_device
from quadmix.proxy.train import pass_rows


def test_a_card_that_pytorch_has_no_kernels_for_is_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90", "sm_120", "compute_120"])
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "V100")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (8, 9))
    assert pick_device("auto") == "cuda"
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (7, 0))
    with pytest.raises(QuadmixError, match="no kernels for a V100"):
        pick_device("auto")


@pytest.fixture
def no_cuda(monkeypatch, tmp_path):
    """PyTorch has a driver too old for it. `tmp_path` stands for both /dev and the PATH."""

    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040).")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.cuda, "init", init)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(device, "_DEVICE_FILES", tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def fake_nvidia_smi(folder, says):
    (folder / "nvidia-smi").write_text(f"#!/bin/sh\necho '{says}'\n")
    (folder / "nvidia-smi").chmod(0o755)


@pytest.mark.parametrize("sign", ["nvml", "device file", "nvidia-smi"])
def test_a_gpu_that_pytorch_cannot_use_stops_auto(no_cuda, monkeypatch, tmp_path, sign):
    if sign == "nvml":
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    elif sign == "device file":
        (tmp_path / "nvidia3").touch()
    else:
        fake_nvidia_smi(tmp_path, "GPU 0: NVIDIA A100 (UUID: GPU-1)")
    with pytest.raises(QuadmixError, match=r"CUDA 13\.0.*too old.*Update the NVIDIA driver.*--device cpu"):
        pick_device("auto")
    monkeypatch.setattr(torch.version, "cuda", None)
    with pytest.raises(QuadmixError, match="built without CUDA"):
        pick_device("auto")
    assert pick_device("cpu") == "cpu"
    for hidden in ("", "-1"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", hidden)
        assert pick_device("auto") == "cpu"


def test_a_machine_without_a_gpu_gets_the_cpu(no_cuda, tmp_path):
    assert pick_device("auto") == "cpu"
    (tmp_path / "nvidiactl").touch()
    fake_nvidia_smi(tmp_path, "No devices found.")
    assert pick_device("auto") == "cpu"


@pytest.mark.parametrize(("name", "gigabytes", "rows"), [("1m", 8, 16), ("85m", 80, 16), ("85m", 24, 4)])
def test_a_pass_fits_the_card(monkeypatch, name, gigabytes, rows):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=gigabytes * 10**9))
    assert pass_rows(PRESETS[name], "cuda") == rows
