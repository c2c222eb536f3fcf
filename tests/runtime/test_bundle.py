"""Tests for bundle integrity checks."""

import shutil

import numpy as np
import pytest

import forgedeploy
from forgedeploy.errors import ArtefactError
from forgedeploy.images.resize import resize_to_input
from forgedeploy.runtime.bundle import FORMAT, Bundle
from tests.helpers import make_image, rewrite_bundle
from tests.networks import create_exporter


@pytest.mark.parametrize(
    ("name", "corrupt", "message"),
    [
        ("model.onnx", lambda data: data[:-1], "truncated or modified"),
        ("model.cpu.onnx", lambda data: data[:999] + bytes([data[999] ^ 1]) + data[1000:], "truncated or modified"),
        ("golden.npz", None, "missing"),
        ("manifest.json", None, "has no manifest"),
        ("manifest.json", lambda data: data[:200], "truncated"),
        ("manifest.json", lambda data: data.replace(b'"threshold": 0.5', b'"threshold": 0.9'), "modified"),
        ("manifest.json", lambda data: data.replace(b'"format": %d' % FORMAT, b'"format": 9'), "format 9.*Upgrade"),
    ],
)
def test_load_reports_corrupt_bundle(bundle_copy, name, corrupt, message):
    path = bundle_copy / name
    if corrupt:
        path.write_bytes(corrupt(path.read_bytes()))
    else:
        path.unlink()
    with pytest.raises(ArtefactError, match=message):
        forgedeploy.load(bundle_copy)


@pytest.mark.parametrize("modification", ["rebuilt", "overwritten in place", "deleted"])
def test_loaded_model_is_unaffected_by_directory_changes(bundle_copy, tmp_path, monkeypatch, modification):
    monkeypatch.setenv("FORGEDEPLOY_CACHE", str(tmp_path / "cache"))
    localizer = forgedeploy.load(bundle_copy, "openvino")
    expected = localizer.locate(make_image()).raw
    shutil.rmtree(tmp_path / "cache")
    if modification == "deleted":
        shutil.rmtree(bundle_copy)
    elif modification == "rebuilt":
        other_graph = create_exporter("fltnet-small").create_bundle("fp16").read("model.cpu.onnx")
        rewrite_bundle(bundle_copy, lambda bundle: bundle.add_file("model.cpu.onnx", other_graph))
    else:
        (bundle_copy / "model.cpu.onnx").write_bytes(b"")
    batch = localizer.backend.infer(np.stack([resize_to_input(make_image(), 128)] * 6))
    assert all(np.array_equal(raw, expected) for raw in batch)


def test_read_rejects_file_modified_after_open(bundle_copy):
    bundle = Bundle.open(bundle_copy)
    (bundle_copy / "golden.npz").write_bytes(b"other")
    with pytest.raises(ArtefactError, match="modified"):
        bundle.read("golden.npz")
