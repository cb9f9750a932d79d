"""A pretrained model's folder is pinned by its content."""

import os

from quadmix.io.storage import write_json
from quadmix.proxy.pretrained_files import pin_model


def test_new_weights_are_a_new_version_whatever_their_file_is_called(tmp_path):
    write_json(tmp_path / "config.json", {})
    write_json(tmp_path / "model.safetensors.index.json", {"weight_map": {"head": "part-1.safetensors"}})
    versions = []
    for modified, content in enumerate([b"old", b"old", b"new"]):
        (weights := tmp_path / "part-1.safetensors").write_bytes(content)
        os.utime(weights, (modified, modified))
        versions.append(pin_model(str(tmp_path)).version)
    assert versions[0] == versions[1] != versions[2]
