"""Tests of checkpoint serialization."""

import pytest
import torch
from safetensors.torch import save_file

from forgedeploy import models
from forgedeploy.errors import ArtefactError
from forgedeploy.metadata import DataLineage
from forgedeploy.models.checkpoint import Checkpoint
from forgedeploy.utils.checkpoint_file import FORMAT


@pytest.mark.parametrize(
    ("model", "architecture"),
    [("dfst-unet-small", {}), ("dfst-unet-small", {"filter": "srm"}), ("fltnet-small", {"attention": "global"})],
)
def test_checkpoint_round_trips(tmp_path, model, architecture):
    saved = Checkpoint.create_untrained(model, tiled=True, **architecture)
    saved.lineage = DataLineage(frozenset({3, 2**62}), frozenset({4}), frozenset({5}))
    saved.save(tmp_path / "c.safetensors")
    loaded = Checkpoint.load(tmp_path / "c.safetensors")
    (tmp_path / "ordinary").touch()
    assert (tmp_path / "c.safetensors").stat().st_mode == (tmp_path / "ordinary").stat().st_mode
    assert (loaded.identity, loaded.lineage) == (saved.identity, saved.lineage)
    assert loaded.card.preprocessing == (preprocessing := saved.card.preprocessing)
    input_batch = torch.randint(256, (1, preprocessing.size, preprocessing.size, 3), dtype=torch.uint8)
    assert torch.equal(
        models.predict(loaded.network, input_batch, preprocessing),
        models.predict(saved.network, input_batch, preprocessing),
    )


@pytest.mark.parametrize(
    ("corrupt_bytes", "message"),
    [
        (lambda data: data[:-100], "truncated"),
        (lambda data: b"", "truncated"),
        (lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:], "altered"),
        (lambda data: data.replace(b"0.485", b"0.585"), "altered"),
        (lambda data: data.replace(b'format\\": %d' % FORMAT, b'format\\": 9'), "format 9.*Upgrade"),
    ],
)
def test_corrupt_checkpoint_raises_specific_error(tmp_path, corrupt_bytes, message):
    Checkpoint.create_untrained("fltnet-small").save(path := tmp_path / "c.safetensors")
    path.write_bytes(corrupt_bytes(path.read_bytes()))
    with pytest.raises(ArtefactError, match=message):
        Checkpoint.load(path)


def test_non_checkpoint_files_are_rejected_without_unpickling(tmp_path):
    torch.save({"a": torch.ones(1)}, tmp_path / "c.pt")
    save_file({"a": torch.ones(1)}, tmp_path / "c.safetensors")
    with pytest.raises(ArtefactError, match=r"PyTorch file.*forgedeploy import"):
        Checkpoint.load(tmp_path / "c.pt")
    with pytest.raises(ArtefactError, match="not a forgedeploy checkpoint"):
        Checkpoint.load(tmp_path / "c.safetensors")
