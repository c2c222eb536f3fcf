"""Test that splits and a model's lineage keep copies of an image out of the held-out data."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from forgedeploy.data.formats import read_dataset
from forgedeploy.data.formats.training_lists import read_training_lineage
from forgedeploy.data.perceptual_hash import cluster_hashes, compute_dhash
from forgedeploy.data.samples import Sample
from forgedeploy.data.splits import Split, exclude_training_samples, extend_lineage, split_samples
from forgedeploy.metadata import DataLineage
from tests.helpers import make_image, save_image


def make_samples(seed, count, flipped_bit_count=None):
    """Return samples with random hashes, or with one random hash of which each has `flipped_bit_count` bits flipped."""
    rng = np.random.default_rng(seed)
    bits = rng.random((count, 256)) < 0.5
    if flipped_bit_count is not None:
        bits = bits[0] ^ (rng.random((count, 256)).argsort(1) < flipped_bit_count)
    return [
        Sample(Path(name := f"{seed}-{index}"), None, name, digest=seed * 10**6 + index, dhash=row.tobytes())
        for index, row in enumerate(np.packbits(bits, axis=1))
    ]


def test_near_duplicates_are_assigned_to_same_split(tmp_path):
    for index in range(30):
        save_image(tmp_path / "authentic" / f"{index}-original.png", make_image(index, 192, 256))
        save_image(tmp_path / "authentic" / f"{index}-resaved.jpg", make_image(index, 192, 256), quality=95)
    split = split_samples(read_dataset(tmp_path).samples, 0.3, 0.3)
    scene_ids = [{sample.image.name.partition("-")[0] for sample in subset} for subset in split]
    assert all(scene_ids) and sum(map(len, scene_ids)) == 30


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("cluster_size", "flipped_bit_count"), [(30, 0), (40, 10), (300, 10)])
def test_large_cluster_is_trained_on_as_a_whole(seed, cluster_size, flipped_bit_count):
    cluster = make_samples(1, cluster_size, flipped_bit_count)
    split = split_samples(cluster + make_samples(2, 100), 0.2, 0.2, seed)
    assert set(cluster) <= set(split.train) and (len(split.validation), len(split.test)) == (20, 20)


def test_template_dataset_is_split_without_separating_copies(warnings):
    scans = make_samples(1, 40, flipped_bit_count=10)
    copies = [
        Sample(Path(f"copy-{scan.image}"), None, f"copy-{scan.image}", digest=-scan.digest, dhash=scan.dhash)
        for scan in scans
    ]
    split = split_samples(scans + copies, 0.25, 0.25)
    assert [(len(subset), len({sample.dhash for sample in subset})) for subset in split] == [
        (40, 20),
        (20, 10),
        (20, 10),
    ]
    assert "80 of the 80 images have a common template" in warnings()[0]
    assert len(exclude_training_samples(split.test, extend_lineage(DataLineage(), split))) == 20


def test_clusters_are_exact_connected_components():
    rng = np.random.default_rng(0)
    walk = np.logical_xor.accumulate(rng.random((300, 256)) < 0.07) ^ (rng.random(256) < 0.5)
    bits = walk[rng.permutation(300)]
    is_connected = (bits[:, None] != bits).sum(2) <= 24
    for _ in range(9):
        is_connected = is_connected.astype(np.float32) @ is_connected > 0
    expected = {frozenset(np.flatnonzero(row).tolist()) for row in is_connected if row.sum() > 1}
    clusters = cluster_hashes(tuple(row.tobytes() for row in np.packbits(bits, axis=1)), 24)
    assert len(expected) > 5 and set(map(frozenset, clusters)) == expected


@pytest.mark.parametrize("trained_on", ["train", "train/list.txt"])
def test_resaved_training_image_counts_as_seen(tmp_path, trained_on):
    for index in range(4):
        image = Image.fromarray(make_image(index, 192, 256))
        if index < 2:
            save_image(tmp_path / f"train/{index}.png", image)
        save_image(tmp_path / f"new/authentic/{index}.jpg", image.resize((200, 150)), quality=85)
    (tmp_path / "train/list.txt").write_text("0.png\n1.png\tmasks/1.png\n")
    lineage, samples = read_training_lineage(tmp_path / trained_on), read_dataset(tmp_path / "new").samples
    assert sorted(sample.image.name for sample in exclude_training_samples(samples, lineage)) == ["2.jpg", "3.jpg"]
    for seed in range(5):
        assert set(samples[:2]) <= set(split_samples(samples, 0.5, 0.5, seed, lineage).train)


def test_lineage_accumulates_hashes_of_training_images_only():
    first, second, test_samples = (make_samples(seed, 3) for seed in range(3))
    lineage = extend_lineage(
        extend_lineage(DataLineage(), Split(first, [], [])), Split(second, test_samples[:1], test_samples)
    )
    assert lineage.dhashes == {sample.dhash for sample in first + second}
    assert lineage.reserved == {sample.digest for sample in test_samples}


def test_copies_are_found_among_100_000_training_hashes():
    queries, content = make_samples(1, 400), np.random.default_rng(0).bytes(32 * 100_000)
    training_hashes = {content[offset : offset + 32] for offset in range(0, len(content), 32)}
    copy_hashes = {bytes(255 - byte for byte in sample.dhash[:3]) + sample.dhash[3:] for sample in queries[::2]}
    lineage = DataLineage(dhashes=frozenset(training_hashes | copy_hashes))
    assert set(exclude_training_samples(queries, lineage)) == set(queries[1::2])


def test_stored_hash_definition_is_fixed():
    brightness = np.random.default_rng(0).integers(0, 256, (16, 17), np.uint8)
    preview = np.dstack([np.kron(brightness, np.ones((3, 3), np.uint8))] * 3)
    assert compute_dhash(preview) == np.packbits(np.diff(brightness.astype(int)) > 0).tobytes()
