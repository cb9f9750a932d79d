"""`doctor` and the checks before a GPU's first proxy, on the CPU. Faults of the device are stood in for."""

import logging
import os
from pathlib import Path

import pytest
import torch

import quadmix
from quadmix.base import kernel_cache
from quadmix.config.presets import Shape, Training
from quadmix.errors import QuadmixError
from quadmix.evaluate import check as device_check
from quadmix.execution import LocalExecutor
from quadmix.proxy import check
from quadmix.proxy import train as trainer
from quadmix.proxy.train import Speedups
from tests.terminal import printed

SHAPE = Shape(layers=1, width=32, heads=2, mlp_width=32, context=20, vocabulary=256)


@pytest.fixture(autouse=True)
def in_this_process(monkeypatch):
    monkeypatch.setattr(LocalExecutor, "map_models", lambda _, work, jobs, __: map(work, jobs))
    check._usable.cache_clear()


def test_doctor_passes_here_and_prints_the_speed(tokenizer):
    text = printed(["doctor", "--device", "cpu"])
    assert all(word in text for word in ("Cache:", "50,277 tokens", "CPU", "tiny proxy trains", "is ready"))


def test_doctor_lists_every_fault_beside_what_passed(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("QUADMIX_CACHE", str(tmp_path / "file" / "cache"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(QuadmixError, match=r"(?s)Versions: .*Cache FAILED.*Tokenizer FAILED.*Device FAILED.*no CUDA"):
        quadmix.doctor(device="cuda", tokenizer=str(tmp_path / "file"))


def test_a_device_with_wrong_gradients_or_scores_is_refused(monkeypatch):
    right, scores = trainer.softmax_gradients, device_check.token_losses
    with monkeypatch.context() as patch:
        patch.setattr(trainer, "softmax_gradients", lambda *given: right(*given[:-1], None))
        with pytest.raises(QuadmixError, match="disagrees with plain PyTorch"):
            device_check.compare_with_cpu("cpu")
    monkeypatch.setattr(device_check, "token_losses", lambda *given: scores(*given) + 0.01)
    with pytest.raises(QuadmixError, match="scores differ"):
        device_check.compare_with_cpu("cpu")


@pytest.mark.parametrize(
    ("graphs", "compiler", "left", "warning"),
    [
        ("work", "works", Speedups(True, True), None),
        ("work", "raises", Speedups(True, False), "without torch.compile, as a check failed: no C compiler"),
        ("are stale", "works", Speedups(False, True), "without CUDA graphs, as a check failed: the "),
        ("are stale", "raises", Speedups(False, False), "without CUDA graphs and torch.compile"),
    ],
)
def test_a_speedup_that_fails_is_left_out_and_named(monkeypatch, caplog, graphs, compiler, left, warning):
    def train(rows, *given, speedups, **named):
        if speedups.compiled and compiler == "raises":
            raise RuntimeError("no C compiler")
        replayed = rows[[0] * len(rows)] if speedups.graphs and graphs == "are stale" else rows
        return trainer.train(replayed, *given, **named)

    monkeypatch.setattr(check, "train", train)
    with caplog.at_level(logging.WARNING, "quadmix"):
        assert check._usable(SHAPE, Training(1e-4, 160, 32), True, "cpu") == left
    assert warning in caplog.text if warning else not caplog.text


def test_a_check_whose_process_crashes_leaves_plain_training(monkeypatch, caplog):
    def crash(*_):
        raise QuadmixError("A worker process died")

    monkeypatch.setattr(LocalExecutor, "map_models", crash)
    monkeypatch.setattr(check, "pass_rows", lambda *_: 16)
    assert check.usable_speedups(SHAPE, Training(1e-3, 40), 1000, "cuda") == check.PLAIN
    assert "without CUDA graphs, as a check failed: its process crashed" in caplog.text


@pytest.mark.skipif(not hasattr(os, "getuid"), reason="needs owners of files")
@pytest.mark.parametrize("others_can_write", [False, True])
def test_kernels_get_a_private_folder_where_numba_has_none(tmp_path, monkeypatch, others_can_write):
    own = tmp_path / f"kernels-{os.getuid()}"
    if others_can_write:
        own.mkdir()
        own.chmod(0o777)
    monkeypatch.setattr(os, "environ", {"QUADMIX_CACHE": str(tmp_path)})
    monkeypatch.setattr(kernel_cache, "_can_write", lambda folder: folder == own)
    monkeypatch.setattr("numba.core.config.reload_config", lambda: None)
    kernel_cache.ensure_kernel_cache()
    chosen = Path(os.environ["NUMBA_CACHE_DIR"])
    assert chosen.is_dir() and (chosen != own) == others_can_write


def test_the_rounding_of_bf16_passes_the_comparison(monkeypatch):
    monkeypatch.setattr(trainer, "training_dtype", lambda _: torch.bfloat16)
    monkeypatch.setattr(check, "_GRADIENT_GAP", check._GRADIENT_GAP / 3)
    assert 0 < device_check.compare_with_cpu("cpu")["training"] < check._LOSS_GAP / 3
