"""Test that each reader either uses an input file or names it as excluded, including a seeded property test."""

import csv
import io
import json
import os
import random
import unicodedata

import pytest
from PIL import Image

import forgedeploy
from forgedeploy.batch.tasks import find_tasks
from forgedeploy.data.formats import read_dataset
from forgedeploy.data.formats.manifests import encode_manifest
from forgedeploy.data.formats.training_lists import read_training_lineage
from tests.data.test_formats import LAYOUTS, MASK, write_files
from tests.helpers import make_image, run_cli

SEEDS = range(4)
STEMS = [
    *("photos", "image", "mask", "label", "authentic", "photo, front", "img;gt", "image|label", "image\tmask"),
    *('12" dent', '"quoted', "it's", " leading", "=1+1", "-", "#1", "a\\b", "100%", "[x]*", "a.b", "0042", "写真"),
    *(unicodedata.normalize("NFD", "dégât"), "\u00e9t\u00e9", "a\u2028b", os.fsdecode(b"caf\xe9")),
]


def generate_names(rng, count=10):
    """Return `count` distinct relative paths with awkward components. Some have no extension."""
    names = [stem + rng.choice([".png", ".PNG", ".jpg", ""]) for stem in rng.sample(STEMS, count)]
    return [rng.choice(["", "", f"{rng.choice(STEMS)} d/"]) + name for name in names]


def write_images(directory, names):
    """Write a distinct image for each of `names`, and return their paths."""
    for index, name in enumerate(names):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(make_image(index)).save(directory / name, "PNG")
    return [directory / name for name in names]


def respell_name(rng, name):
    """Return `name` as another program could list it: in NFC, or with Windows separators."""
    return rng.choice([name, unicodedata.normalize("NFC", name), name if "\\" in name else name.replace("/", "\\")])


def format_table(rng, header, rows):
    writer = csv.writer(buffer := io.StringIO(), delimiter=rng.choice(",;\t"))
    writer.writerows([header, *rows])
    return buffer.getvalue()


def write_text(path, text):
    path.write_bytes(text.encode(errors="surrogateescape"))
    return path


def write_user_dataset(rng, directory, layout, names):
    """Write an image for each of `names` in `layout`, and return the paths that a reader must use."""
    subdirectory = {"authentic": "authentic", "labels": "forged", "plain": "images"}.get(layout, "")
    if layout == "plain":
        write_files(directory / "masks", {f"{os.path.splitext(name)[0]}.png": MASK for name in names})
    paths = write_images(directory / subdirectory, names)
    listed_names = [f"./{respell_name(rng, name)}" for name in names]
    size = {"height": 48, "width": 64}
    if layout == "csv":
        write_text(directory / "manifest.csv", format_table(rng, ["label", "image"], [[0, n] for n in listed_names]))
    elif layout == "json":
        write_text(directory / "manifest.json", json.dumps([[name, "Negative"] for name in listed_names]))
    elif layout == "coco":
        images = [{"id": index, "file_name": name} | size for index, name in enumerate(listed_names)]
        write_text(directory / "coco.json", json.dumps({"images": images, "annotations": []}))
    elif layout == "labelme":
        for index, name in enumerate(listed_names):
            write_text(directory / f"{index}.json", json.dumps({"shapes": [], "imagePath": name}))
    return paths


def add_unrelated_files(rng, directory):
    """Write images and other files that no layout lists into random subdirectories of `directory`."""
    directories = [directory, directory / "other", *sorted(path for path in directory.rglob("*") if path.is_dir())]
    for name in generate_names(rng, 4):
        write_images(rng.choice(directories), [f"extra {name}"])
    for name in ("notes.txt", ".DS_Store", "._a.jpg", "truncated.jpg"):
        write_files(rng.choice(directories), {name: "not an image"})


def find_unreported_files(dataset, directory):
    """Return the files under `directory`, except annotation files, that `dataset` neither uses nor excludes."""
    used_paths = [sample.image for sample in dataset.samples]
    excluded_files = dataset.skipped + dataset.ignored
    reported_paths = used_paths + [excluded.path for excluded in excluded_files]
    assert len(set(reported_paths)) == len(reported_paths) and all(excluded.reason for excluded in excluded_files)
    unreported_paths = {path for path in directory.rglob("*") if path.is_file()}.difference(reported_paths)
    return {
        path
        for path in unreported_paths - {sample.mask for sample in dataset.samples}
        if path.suffix not in (".csv", ".json")
    }


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("layout", ["loose", "authentic", "labels", "plain", "csv", "json", "coco", "labelme"])
def test_user_layout_uses_every_listed_image_and_reports_other_files(tmp_path, layout, seed):
    rng = random.Random(f"{layout} {seed}")
    paths = write_user_dataset(rng, directory := tmp_path / "data", layout, generate_names(rng))
    add_unrelated_files(rng, directory)
    dataset = read_dataset(directory, allow_unlabelled=layout == "loose")
    assert set(paths) <= {sample.image for sample in dataset.samples}
    assert find_unreported_files(dataset, directory) == set()
    (manifest_path := tmp_path / "split.csv").write_bytes(encode_manifest(manifest_path, dataset.samples))
    assert [sample.sha256 for sample in read_dataset(manifest_path).samples] == [s.sha256 for s in dataset.samples]


@pytest.mark.parametrize("seed", SEEDS[:2])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_public_layout_reports_every_unused_file(tmp_path, layout, seed):
    files, *expected_names = LAYOUTS[layout]
    add_unrelated_files(random.Random(f"{layout} {seed}"), write_files(tmp_path, files))
    dataset = read_dataset(tmp_path)
    # The mask of an image that validation skips is reported through that image.
    unreported_paths = find_unreported_files(dataset, tmp_path)
    assert len(unreported_paths) <= len(expected_names[-1].split())
    assert all(files[path.relative_to(tmp_path).as_posix()] is not None for path in unreported_paths)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("list_format", ["lines", "quoted", "nul", "column", "table"])
def test_file_list_gives_every_image_to_locate_and_import(tmp_path, list_format, seed):
    rng = random.Random(f"{list_format} {seed}")
    paths = write_images(tmp_path, names := generate_names(rng, 16))
    listed_names = [respell_name(rng, name) for name in names]
    text = {
        "lines": "".join(f"{name}\n" for name in listed_names),
        "quoted": "".join(f'"{name}"\r\n' for name in listed_names),
        "nul": "".join(f"{name}\0" for name in listed_names),
        "column": format_table(rng, ["Image path"], [[f"./{name}"] for name in listed_names]),
        "table": format_table(rng, ["note", "image"], [['a "b"\nc', f"./{name}"] for name in listed_names]),
    }[list_format]
    list_path = write_text(tmp_path / ("list.csv" if list_format in ("column", "table") else "list.txt"), text)
    assert [task.path for task in find_tasks([list_path], tmp_path / "out")] == list(map(str, paths))
    assert len(read_training_lineage(list_path).trained) == len(paths)


def test_authentic_subdirectory_does_not_hide_other_unlabelled_images(tmp_path, warnings):
    write_images(tmp_path, ["authentic/a.png", "b.png", "2026/c.png", "2026/d.png", "known fakes/e.png"])
    dataset = read_dataset(tmp_path, allow_unlabelled=True)
    assert sorted(sample.image.name for sample in dataset.samples) == ["a.png", "b.png", "c.png", "d.png"]
    assert "'known fakes' suggests that it is not authentic" in dataset.skipped[0].reason
    assert len(read_dataset(tmp_path).skipped) == 4
    assert warnings()[-2:] == [
        "Using 1 images; skipped 4 and ignored 0 other files.",
        f"Skipped {tmp_path}/2026/c.png and 3 more: it is in no known layout; move it to images/, masks/ or authentic/",
    ]


def test_unlabelled_image_beside_forgeries_is_not_assumed_authentic(tmp_path):
    write_images(tmp_path, ["authentic/a.png", "forged/b.png", "c.png"])
    assert [skipped.image.name for skipped in read_dataset(tmp_path, allow_unlabelled=True).skipped] == ["c.png"]


def test_each_invalid_manifest_row_is_skipped_with_its_line(tmp_path):
    write_images(tmp_path, ["a.png", "b.png"])
    manifest_path = write_text(
        tmp_path / "m.csv", "image,mask\n,m.png\n,m.png\nc\0.png,m.png\nb.png,m\0.png\na.png,authentic"
    )
    reasons = sorted(
        skipped.reason.removeprefix(f"{manifest_path}, ") for skipped in read_dataset(manifest_path).skipped
    )
    assert [" ".join(reason.split()[:5]) for reason in reasons] == [
        "line 2 has an empty",
        "line 3 has an empty",
        "line 4 has a NUL",
        "line 5 has a NUL",
    ]


def test_data_check_ignores_its_own_contact_sheet(tmp_path):
    write_files(tmp_path, {"authentic/a.png": None, "README": "text"})
    for expected_count in (1, 2):
        result = run_cli("data", "check", tmp_path, "--sheet", tmp_path / "sheet.jpg")
        assert result.exit_code == 0 and f"{expected_count} other files ignored" in result.stdout


def test_synth_reports_every_unused_file(tmp_path):
    write_files(tmp_path / "in", {"a.png": make_image(0, 96, 96), "small.png": make_image(0, 8, 8), "b.pdf": "text"})
    result = forgedeploy.synthesize(tmp_path / "in", tmp_path / "out", 1)
    assert [record["image"] for record in result["skips"]] == [str(tmp_path / "in/small.png")]
    assert result["ignored_files"] == [{"file": str(tmp_path / "in/b.pdf"), "reason": "it is not an image"}]
