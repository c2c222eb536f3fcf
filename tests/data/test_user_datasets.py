import base64
import csv
import hashlib
import io
import json

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco

import forgedeploy
from forgedeploy.data.formats import read_dataset
from forgedeploy.data.formats.manifests import encode_manifest
from forgedeploy.data.formats.split_names import find_filename_split
from forgedeploy.data.splits import split_samples
from forgedeploy.errors import DataError, UsageError
from forgedeploy.loading import open_model
from tests.helpers import make_box_mask, make_image, run_cli, save_image, write_dataset

FAST_TRAIN_OPTIONS = {"max_steps": 2, "batch_size": 4, "validations": 1, "device": "cpu"}
BOX_VERTICES = [[8, 8], [40, 8], [40, 24], [8, 24]]


def write_manifest(directory, rows, header="image,label,split,claim_id,phone"):
    (directory / "manifest.csv").write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]))
    return directory


def write_labelled_dataset(directory, get_split_name=lambda index: "", size=48):
    write_dataset(directory, 15, 15, size)
    names = [(f"images/f{index}.jpg", "forged", index) for index in range(15)] + [
        (f"authentic/a{index}.jpg", "0", index) for index in range(15)
    ]
    return write_manifest(
        directory,
        [(name, label, get_split_name(index), f"{index // 3:04d}", "AB"[index % 2]) for name, label, index in names],
    )


def read_samples_by_name(path):
    return {sample.image.name: sample for sample in read_dataset(path).samples}


def test_image_level_labels_are_evaluated_by_column(bundle, localizer, tmp_path, warnings):
    data = write_labelled_dataset(tmp_path / "data", size=150)
    result = forgedeploy.evaluate(bundle, data, tmp_path / "e", by="Phone")
    assert (result["forged"], result["skipped"], result["pixel_f1"], result["detection_rate"]["photos"]) == (
        15,
        0,
        None,
        15,
    )
    assert result["image_auc"] > 0.8 and [group["forged"] for group in result["by"]["Phone"].values()] == [8, 7]
    assert warnings()[0] == "These columns are unused and only copied to the output: claim_id."
    assert warnings()[2].endswith("f0.png and 14 more: the manifest does not use it")
    table = list(csv.DictReader(io.StringIO((tmp_path / "e/evaluation.csv").read_text("utf-8-sig"))))
    assert (table[0]["claim_id"], table[0]["phone"]) == ("'0000", "A")
    assert "Did you mean 'phone'" in run_cli("eval", bundle, "--data", data, "--by", "phones").stderr
    (data / "manifest.csv").unlink()
    (data / "masks").rename(tmp_path / "moved_masks")
    assert forgedeploy.evaluate(bundle, data)["image_auc"] == result["image_auc"]


@pytest.mark.slow
def test_image_level_labels_enable_image_loss(tmp_path):
    data = write_labelled_dataset(tmp_path / "data")
    trained = open_model(forgedeploy.train("fltnet-small", data, tmp_path / "run", **FAST_TRAIN_OPTIONS))
    assert trained.training["recipe"]["image"] > 0 and "image_auc" in trained.training["validation"]
    assert any(
        sample.forged and not sample.mask for sample in read_samples_by_name(tmp_path / "run/train.csv").values()
    )


@pytest.mark.slow
def test_split_column_determines_splits(tmp_path):
    data = write_labelled_dataset(tmp_path / "data", lambda index: "Test" if index >= 10 else "train")
    checkpoint_path = forgedeploy.train("fltnet-small", data, tmp_path / "run", "small-data", **FAST_TRAIN_OPTIONS)
    assert set(read_samples_by_name(tmp_path / "run/test.csv")) == {
        f"{prefix}{index}.jpg" for prefix in "af" for index in range(10, 15)
    }
    assert (
        read_samples_by_name(tmp_path / "run/validation.csv")
        and read_samples_by_name(tmp_path / "run/test.csv")["f10.jpg"].get_column_value("claim_id") == "0003"
    )
    result = forgedeploy.evaluate(checkpoint_path, data, backend="pytorch")
    assert (result["forged"], result["authentic"], result["in_other_splits"], result["left_out"]) == (5, 5, 20, 0)
    with pytest.raises(DataError, match="'0003' to multiple splits"):
        forgedeploy.check_data(data, group_by="claim_id")
    with pytest.raises(DataError, match="split 'tset' is unknown"):
        read_dataset(write_labelled_dataset(tmp_path / "data", lambda _: "tset"))


@pytest.mark.slow
def test_group_is_assigned_to_single_split(tmp_path):
    data = write_labelled_dataset(tmp_path / "data")
    forgedeploy.train("fltnet-small", data, tmp_path / "run", group_by="Claim ID", test=0.2, **FAST_TRAIN_OPTIONS)
    claim_ids = [
        {
            sample.get_column_value("claim_id")
            for sample in read_samples_by_name(tmp_path / f"run/{split_name}.csv").values()
        }
        for split_name in ("train", "validation", "test")
    ]
    assert list(map(len, claim_ids)) == [3, 1, 1] and len(set.union(*claim_ids)) == 5
    with pytest.raises(UsageError, match="no column"):
        forgedeploy.check_data(write_dataset(tmp_path / "plain", 2, 2, 48), group_by="claim_id")


def write_coco(directory, segmentations, file="annotations/instances_default.json"):
    images = [
        {"id": index, "file_name": f"{index}.png", "height": 48, "width": 64, "phone": "A"}
        for index in range(len(segmentations))
    ]
    for image in images:
        save_image(directory / "images" / image["file_name"], make_image(image["id"]))
    annotations = [
        {"image_id": index, "category_id": 1, "segmentation": segmentation}
        for index, segmentation in enumerate(segmentations)
        if segmentation is not None
    ]
    annotations.append({"image_id": 0, "category_id": 2, "segmentation": [[0, 0, 60, 0, 60, 40]]})
    content = {
        "images": images,
        "annotations": annotations,
        "categories": [{"id": 1, "name": "splice"}, {"id": 2, "name": "authentic"}],
    }
    (directory / file).parent.mkdir(exist_ok=True)
    (directory / file).write_text(json.dumps(content))
    return directory / file


def test_coco_segmentation_formats_are_rasterized(tmp_path):
    compressed_rle = coco.encode(np.asfortranarray(make_box_mask(), np.uint8))
    flat_mask = make_box_mask().T.ravel()
    run_lengths = np.diff([0, *np.flatnonzero(np.diff(flat_mask)) + 1, flat_mask.size]).tolist()
    segmentations = [
        [np.ravel(BOX_VERTICES).tolist()],
        {"size": [48, 64], "counts": run_lengths},
        compressed_rle | {"counts": compressed_rle["counts"].decode()},
    ]
    file = write_coco(tmp_path, [*segmentations, None, []])
    (tmp_path / "round_trip.csv").write_bytes(encode_manifest(tmp_path / "round_trip.csv", read_dataset(file).samples))
    for source in (tmp_path, file, tmp_path / "round_trip.csv"):
        samples = read_samples_by_name(source)
        assert (
            all(np.array_equal(samples[f"{index}.png"].load_mask(), make_box_mask()) for index in range(3))
            and samples["0.png"].get_column_value("phone") == "A"
        )
        assert [(samples[name].forged, samples[name].mask) for name in ("3.png", "4.png")] == [
            (False, None),
            (True, None),
        ]


@pytest.mark.parametrize(
    "corrupt_segmentation",
    [
        {"size": [48, 64], "counts": [5, 10**6]},
        {"size": [48, 64], "counts": [5, 5]},
        {"size": [64, 48], "counts": [3072]},
        [[0, 0, 1e12, 0, 5, 5]],
        [["a"] * 6],
    ],
    ids=str,
)
def test_corrupt_segmentation_skips_image(tmp_path, corrupt_segmentation):
    (skipped,) = read_dataset(write_coco(tmp_path, [[np.ravel(BOX_VERTICES).tolist()], corrupt_segmentation])).skipped
    assert skipped.image.name == "1.png" and "is not valid COCO" in skipped.reason


def test_labelme_shapes_are_rasterized(tmp_path):
    Image.fromarray(np.ones((16, 32), np.uint8)).save(patch := io.BytesIO(), "PNG")
    shapes = {
        "polygon": {"points": [[8, 8], [39, 8], [39, 23], [8, 23]]},
        "rectangle": {"points": [[39, 23], [8, 8]]},
        "mask": {"points": [[8, 8], [39, 23]], "mask": base64.b64encode(patch.getvalue()).decode()},
        "circle": {"points": [[30, 20], [30, 30]]},
        "clean": None,
    }
    for index, (shape_type, shape) in enumerate(shapes.items()):
        save_image(tmp_path / f"{shape_type}.jpg", make_image(index))
        annotated_shapes = [shape | {"label": "dent", "shape_type": shape_type}] if shape else []
        image_info = {"imagePath": f"..\\old\\{shape_type}.jpg", "imageHeight": 48, "imageWidth": 64}
        (tmp_path / f"{shape_type}.json").write_text(
            json.dumps({"version": "5", "flags": {}, "shapes": annotated_shapes} | image_info)
        )
    save_image(tmp_path / "unannotated.jpg", make_image(8))
    save_image(tmp_path / "authentic/a.jpg", make_image(9))
    (tmp_path / "settings.json").write_text("{invalid json")
    samples = read_samples_by_name(tmp_path)
    assert all(
        np.array_equal(samples[f"{shape_type}.jpg"].load_mask(), make_box_mask())
        for shape_type in ("polygon", "rectangle", "mask")
    )
    assert samples["circle.jpg"].load_mask().sum() == pytest.approx(np.pi * 10.5**2, rel=0.05)
    assert not samples["clean.jpg"].forged and not samples["a.jpg"].forged
    assert [(skipped.image.name, skipped.reason) for skipped in read_dataset(tmp_path).skipped] == [
        ("unannotated.jpg", "no annotation file lists it")
    ]


def write_labelme(path, shapes, **content):
    defaults = {"imagePath": f"{path.stem}.png", "imageData": None, "imageHeight": 48, "imageWidth": 64}
    path.write_text(json.dumps({"shapes": shapes} | defaults | content, sort_keys=True))


def make_rectangle(label, left, top, right, bottom):
    return {"label": label, "shape_type": "rectangle", "points": [[left, top], [right - 1, bottom - 1]]}


@pytest.mark.parametrize("label", ["_background_", "__ignore__"])
def test_labelme_background_and_ignore_shapes_are_not_forged(tmp_path, label):
    shapes = [
        make_rectangle(label, 0, 0, 64, 48),
        make_rectangle("background swap", 8, 8, 40, 24),
        make_rectangle(label, 12, 12, 20, 20),
    ]
    for index, (name, image_shapes) in enumerate({"hole": shapes, "unmarked": shapes[-1:]}.items()):
        save_image(tmp_path / f"{name}.png", make_image(index))
        write_labelme(tmp_path / f"{name}.json", image_shapes)
    samples, expected_mask = read_samples_by_name(tmp_path), make_box_mask()
    expected_mask[12:20, 12:20] = False
    assert np.array_equal(samples["hole.png"].load_mask(), expected_mask) and not samples["unmarked.png"].forged


def test_labelme_null_size_is_that_of_upright_image(tmp_path):
    (exif := Image.Exif())[0x0112] = 6
    save_image(tmp_path / "a.png", make_image(0, 64, 48), exif=exif)
    write_labelme(tmp_path / "a.json", [make_rectangle("dent", 8, 8, 40, 24)], imageHeight=None, imageWidth=None)
    assert np.array_equal(read_samples_by_name(tmp_path)["a.png"].load_mask(), make_box_mask())


def test_labelme_points_shape_marks_each_point(tmp_path):
    save_image(tmp_path / "a.png", make_image())
    write_labelme(tmp_path / "a.json", [{"label": "dent", "shape_type": "points", "points": [[10, 10], [50, 30]]}])
    mask = read_samples_by_name(tmp_path)["a.png"].load_mask()
    assert (mask[10, 10], mask[30, 50], mask[20, 30]) == (True, True, False)


def test_labelme_image_data_replaces_missing_image_file(tmp_path):
    image = make_image(0, 240, 320)  # Its base64 text precedes `shapes` by more than the 64 KiB that detection reads.
    Image.fromarray(image).save(buffer := io.BytesIO(), "PNG")
    content = {"imageData": base64.b64encode(buffer.getvalue()).decode(), "imageHeight": 240, "imageWidth": 320}
    write_labelme(tmp_path / "a.json", [make_rectangle("dent", 8, 8, 40, 24)], **content)
    write_labelme(tmp_path / "corrupt.json", [], imageData="a")
    dataset = read_dataset(tmp_path)
    assert [skipped.image.name for skipped in dataset.skipped] == ["corrupt.json"]
    (tmp_path / "round_trip.csv").write_bytes(encode_manifest(tmp_path / "round_trip.csv", dataset.samples))
    for (sample,) in (dataset.samples, read_dataset(tmp_path / "round_trip.csv").samples):
        decoded_image, mask = sample.read()
        assert np.array_equal(decoded_image, image) and np.array_equal(mask, make_box_mask(240, 320))
        assert sample.sha256 == hashlib.sha256(buffer.getvalue()).hexdigest()


@pytest.mark.parametrize(
    ("annotation_template", "image_template", "split_words"),
    [
        ("annotations/instances_{}2017.json", "{}2017", ("train", "val", "test")),
        ("annotations/instances_{}.json", "images/{}", ("Train", "Validation", "Test")),
        ("{}_annotations.json", "{}", ("train", "val", "test")),
        ("{}/_annotations.coco.json", "{}", ("train", "valid", "test")),
        (None, "{}/authentic", ("train", "valid", "test")),
        (None, "authentic/{}", ("training", "val", "testing")),
    ],
)
def test_split_in_file_or_directory_name_is_preserved(tmp_path, annotation_template, image_template, split_words):
    expected_paths = []
    for split_index, word in enumerate(split_words):
        paths = [tmp_path / image_template.format(word) / f"{index}.png" for index in range(3)]
        expected_paths.append({save_image(path, make_image(3 * split_index + int(path.stem))) for path in paths})
        if annotation_template:
            images = [{"id": path.stem, "file_name": path.name, "height": 48, "width": 64} for path in paths]
            (annotation_path := tmp_path / annotation_template.format(word)).parent.mkdir(exist_ok=True)
            annotation_path.write_text(json.dumps({"images": images, "annotations": []}))
    dataset = read_dataset(tmp_path)
    assert [
        {sample.image for sample in subset} for subset in split_samples(dataset.samples, 0.3, 0.3)
    ] == expected_paths
    assert not dataset.skipped and not dataset.ignored and len({sample.source_id for sample in dataset.samples}) == 9


def test_split_directory_applies_only_beside_other_data(tmp_path):
    for index, name in enumerate(("train", "test")):
        save_image(tmp_path / name / "authentic/a.png", make_image(index))
    assert [sample.split_name for sample in read_dataset(tmp_path / "test").samples] == [""]
    samples = read_dataset([tmp_path / "train", tmp_path / "test"]).samples
    assert [sample.split_name for sample in samples] == ["test", "train"]


@pytest.mark.parametrize(
    ("directories", "expected_splits"),
    [
        (["authentic", "authentic/test"], ["", ""]),
        (["other/authentic", "test/authentic"], ["", "test"]),
        (["authentic/test", "authentic/train"], ["test", "train"]),
        (["TestSet/authentic", "train_images/authentic", "val_set/authentic"], ["test", "train", "validation"]),
        (["latest/authentic", "test_drive/authentic"], ["", ""]),
    ],
)
def test_directory_names_assign_splits_unless_coincidental(tmp_path, directories, expected_splits):
    for index, directory in enumerate(directories):
        save_image(tmp_path / directory / "a.png", make_image(index))
    assert [sample.split_name for sample in read_dataset(tmp_path).samples] == expected_splits


@pytest.mark.parametrize(("stem", "expected_split"), [("trainset", "train"), ("TestSet", "test"), ("dataset", "")])
def test_annotation_file_name_gives_split(stem, expected_split):
    assert find_filename_split(stem)[0] == expected_split


def test_bundle_and_negated_directory_name_are_not_skipped(tmp_path):
    for index, name in enumerate(("non-fake/a.png", "not edited/a.png", "bundle/sample.jpg")):
        save_image(tmp_path / name, make_image(index))
    (tmp_path / "bundle/golden.npz").touch()
    dataset = read_dataset(tmp_path, allow_unlabelled=True)
    assert (len(dataset.samples), dataset.skipped, len(dataset.ignored)) == (2, [], 2)


def test_roboflow_variants_have_one_source_image(tmp_path):
    names = ["a_jpg.rf.0a1b.jpg", "a_jpg.rf.2c3d.jpg", "b_jpg.rf.4e5f.jpg"]
    for index, name in enumerate(names):
        save_image(tmp_path / name, make_image(index))
    images = [{"id": name, "file_name": name, "height": 48, "width": 64} for name in names]
    (tmp_path / "_annotations.coco.json").write_text(json.dumps({"images": images, "annotations": []}))
    first, second, third = (sample.source_id for sample in read_dataset(tmp_path).samples)
    assert first == second != third
