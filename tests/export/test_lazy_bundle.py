"""Test the cached export of checkpoints."""

import forgedeploy
from forgedeploy.export import lazy_bundle
from tests.helpers import make_image, run_python, save_image


def test_cached_checkpoint_loads_without_torch(checkpoint, tmp_path):
    path = save_image(tmp_path / "a.png", make_image())
    expected_score = forgedeploy.load(checkpoint, "openvino").locate(path).score
    code = """import sys, forgedeploy
print(forgedeploy.load(sys.argv[1], "openvino").locate(sys.argv[2]).score, "torch" in sys.modules)"""
    assert run_python(code, checkpoint, path).split() == [str(expected_score), "False"]


def test_exporter_change_invalidates_cached_export(checkpoint, monkeypatch):
    checkpoint_file = forgedeploy.loading.open_model(checkpoint)
    previous_digests = lazy_bundle.LazyBundle(checkpoint_file).create_bundle().digests
    monkeypatch.setattr(lazy_bundle, "_hash_exporter_sources", lambda: "later")
    assert not set(previous_digests.values()) & set(
        lazy_bundle.LazyBundle(checkpoint_file).create_bundle().digests.values()
    )
