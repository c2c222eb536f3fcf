"""These tests verify that each row of `locate` describes the bytes that were examined, within and across runs."""

import builtins
import hashlib
import io
import json
import os
import shutil
from collections import Counter

import numpy as np
import pytest
from PIL import Image

import forgedeploy
from forgedeploy.batch import tasks
from forgedeploy.errors import DataError, UsageError
from forgedeploy.images import memory_budget
from forgedeploy.runtime.localizer import Localizer
from forgedeploy.utils.display_paths import make_display_paths
from forgedeploy.utils.output_directory import OutputDirectory, lock_output_directory
from tests.helpers import read_directory, read_result_rows, save_image
from tests.runtime.test_score import ContrastBackend, make_metadata, make_striped_image

FORGED, AUTHENTIC = make_striped_image(32), np.full((32, 32, 3), 127, np.uint8)
OUTPUT_KINDS = "mask", "heatmap", "overlay", "photo"


@pytest.fixture
def stub_localizer():
    return Localizer(ContrastBackend(), make_metadata(), "stub")


@pytest.fixture
def run_locate(stub_localizer, tmp_path):
    """Return a function that runs `locate` from `tmp_path`/input to `tmp_path`/out."""
    return lambda **options: forgedeploy.locate(stub_localizer, tmp_path / "input", tmp_path / "out", **options)


def save_pages(path, *pages):
    save_image(path, pages[0], save_all=True, append_images=[Image.fromarray(page) for page in pages[1:]])


def read_output_images(directory, row):
    return {kind: (directory / row[kind]).read_bytes() for kind in OUTPUT_KINDS if kind in row}


@pytest.mark.parametrize("outputs", [[], ["mask", "overlay"]])
def test_each_file_is_opened_once_per_run(run_locate, tmp_path, monkeypatch, outputs):
    for name in ("a.jpg", "b.png"):
        save_image(tmp_path / "input" / name, FORGED)
    save_pages(tmp_path / "input" / "c.tif", FORGED, AUTHENTIC, FORGED)
    (tmp_path / "input" / "d.pdf").write_text("%PDF")
    opened_names, open_file = [], builtins.open

    def record_open(path, *arguments, **options):
        if str(path).startswith(str(tmp_path / "input")):
            opened_names.append(os.path.basename(path))
        return open_file(path, *arguments, **options)

    for module in (builtins, io):
        monkeypatch.setattr(module, "open", record_open)
    for expected_reused in (0, 5, 4):
        opened_names.clear()
        assert run_locate(outputs=outputs)["reused"] == expected_reused
        assert Counter(opened_names) == Counter(["a.jpg", "b.png", "c.tif", "d.pdf"])
        if expected_reused:
            save_image(tmp_path / "input" / "b.png", AUTHENTIC)


@pytest.mark.parametrize("outputs", [[], ["mask"]])
def test_file_replaced_during_inference_is_examined_again(run_locate, stub_localizer, tmp_path, monkeypatch, outputs):
    original_content = save_image(path := tmp_path / "input" / "a.png", AUTHENTIC).read_bytes()
    locate_batch = Localizer.locate_batch

    def replace_file_after_inference(*arguments, **options):
        results = locate_batch(*arguments, **options)
        save_image(path, FORGED)
        return results

    monkeypatch.setattr(Localizer, "locate_batch", replace_file_after_inference)
    run_locate(outputs=outputs)
    (row,) = read_result_rows(tmp_path / "out")
    assert (row["forged"], row["sha256"]) == (False, hashlib.sha256(original_content).hexdigest())
    assert run_locate(outputs=outputs)["flagged"] == 1


def test_row_of_release_0_1_is_not_reused(run_locate, tmp_path):
    save_image(tmp_path / "input" / "a.png", FORGED)
    run_locate()
    (row,) = read_result_rows(tmp_path / "out")
    old_row = {key: value for key, value in row.items() if key != "page_count" and not key.endswith("_sha256")}
    for outputs in (["mask", "heatmap", "overlay"], []):
        with (
            lock_output_directory(tmp_path / "out", "locate") as directory,
            directory.write_atomically("results.jsonl", mutable=True) as path,
        ):
            path.write_text(json.dumps(old_row | {"score": 0.001, "forged": False}) + "\n")
        assert run_locate(outputs=outputs)["flagged"] == 1
        assert not outputs or read_result_rows(tmp_path / "out") == [row]
        assert run_locate(outputs=outputs)["reused"] == 1


@pytest.mark.parametrize("kind", OUTPUT_KINDS)
@pytest.mark.parametrize("replacement", [b"", b"another image"], ids=["empty", "swapped"])
def test_corrupt_output_image_is_written_again(run_locate, tmp_path, kind, replacement):
    save_image(tmp_path / "input" / "a.png", FORGED)
    run_locate()
    (row,) = read_result_rows(output_directory := tmp_path / "out")
    expected_images = read_output_images(output_directory, row)
    (output_directory / row[kind]).write_bytes(replacement)
    assert [run_locate()["reused"] for _ in range(2)] == [0, 1]
    assert read_output_images(output_directory, *read_result_rows(output_directory)) == expected_images
    assert (output_directory / row[kind]).read_bytes() == (replacement or expected_images[kind])


def test_replaced_file_leaves_no_row_or_image_of_its_previous_pages(run_locate, tmp_path):
    for pages in ([FORGED] * 3, [AUTHENTIC] * 2, [FORGED]):
        save_pages(tmp_path / "input" / "a.tif", *pages)
        run_locate(outputs=["mask"])
        expected_names = [f"a.tif.page{index + 1}.mask.png" for index in range(len(pages))]
        expected_names = expected_names if len(pages) > 1 else ["a.tif.mask.png"]
        assert [row["mask"] for row in read_result_rows(tmp_path / "out")] == expected_names
        assert sorted(path.name for path in (tmp_path / "out").glob("*.png")) == expected_names


def test_interrupted_file_resumes_at_next_page_and_has_no_stale_row(run_locate, tmp_path, monkeypatch):
    save_pages(path := tmp_path / "input" / "a.tif", AUTHENTIC, AUTHENTIC, AUTHENTIC)
    run_locate()
    write = OutputDirectory.write

    def interrupt_after(interrupted_name):
        def write_and_interrupt(self, name, *arguments, **options):
            write(self, name, *arguments, **options)
            if name == interrupted_name:
                raise KeyboardInterrupt

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
            patch.setattr(OutputDirectory, "write", write_and_interrupt)
            run_locate()

    save_pages(path, FORGED, FORGED, FORGED)
    interrupt_after("a.tif.page1.overlay.jpg")
    forgedeploy.locate(Localizer(ContrastBackend(), make_metadata(), "other"), path, tmp_path / "out", outputs=[])
    assert not any("overlay" in row for row in read_result_rows(tmp_path / "out"))
    interrupt_after("a.tif.page3.mask.png")
    counts = run_locate()
    assert (counts["reused"], counts["flagged"]) == (2, 3)


def test_edited_journal_is_not_replaced(run_locate, tmp_path):
    save_image(tmp_path / "input" / "a.png", FORGED)
    run_locate()
    (row,) = read_result_rows(tmp_path / "out")
    (tmp_path / "out" / "results.jsonl").write_text(json.dumps(row | {"forged": False}) + "\n")
    expected_files = read_directory(tmp_path / "out")
    with pytest.raises(UsageError, match=r"results\.jsonl has been changed"):
        run_locate()
    assert read_directory(tmp_path / "out") == expected_files


def test_journal_without_recorded_digest_is_kept(run_locate, tmp_path):
    save_image(tmp_path / "input" / "a.png", FORGED)
    with (
        lock_output_directory(tmp_path / "out", "locate") as directory,
        directory.write_atomically("results.jsonl", mutable=True) as path,
    ):
        path.write_text(content := '{"reviewed": 1}\n')
    for _ in range(2):
        run_locate()
        assert (tmp_path / "out" / "results.previous.jsonl").read_text() == content


def test_shared_outputs_hold_no_absolute_path_from_a_manifest(stub_localizer, tmp_path):
    image_path = save_image(tmp_path / "private" / "2026" / "claim" / "a.png", FORGED)
    rows = [f"{image_path},{image_path}", f"{image_path.parent}/\udce9.png,", "C:\\private\\2026\\claim\\b.png,"]
    (manifest_path := tmp_path / "m.csv").write_bytes(os.fsencode("\n".join(["image,mask", *rows])))
    assert forgedeploy.locate(stub_localizer, manifest_path, tmp_path / "out")["errors"] == 2
    for name in ("results.csv", "report.html"):
        assert "private" not in (tmp_path / "out" / name).read_text()
    assert make_display_paths([tmp_path / rows[2].rstrip(",")], [manifest_path]) == ["claim/b.png"]


def test_output_directory_is_reused_after_its_visible_files_are_deleted(run_locate, tmp_path):
    save_image(tmp_path / "input" / "a.png", FORGED)
    run_locate()
    for path in (tmp_path / "out").glob("[!.]*"):
        path.unlink()
    assert run_locate()["flagged"] == 1


def test_read_ahead_of_large_files_is_bounded(stub_localizer, tmp_path, monkeypatch):
    path, read_paths, read_encoded_image = save_image(tmp_path / "a.bmp", FORGED), [], tasks.read_encoded_image
    monkeypatch.setattr(memory_budget, "PIXEL_BUDGET", 32 * 32)
    monkeypatch.setattr(tasks, "read_encoded_image", lambda *args: read_paths.append(args) or read_encoded_image(*args))
    for outputs in ([], ["mask"]):
        read_paths.clear()
        results = tasks.run_tasks(stub_localizer, [tasks.Task(str(path), "a.bmp")] * 12, outputs)
        assert [len(read_paths) for _ in results] == list(range(1, 13))


def test_empty_list_succeeds_but_empty_directory_fails(run_locate, stub_localizer, tmp_path):
    (tmp_path / "input").mkdir()
    with pytest.raises(DataError, match="No images"):
        run_locate()
    save_image(tmp_path / "input" / "a.png", FORGED)
    run_locate(csv=True)
    (tmp_path / "new.txt").write_text("")
    counts = forgedeploy.locate(stub_localizer, tmp_path / "new.txt", tmp_path / "out")
    assert (counts["photos"], counts["errors"], len(read_result_rows(tmp_path / "out"))) == (0, 0, 1)
    assert "a.png" not in (tmp_path / "out" / "results.csv").read_text()


def test_list_with_unusable_names_reveals_no_absolute_path(stub_localizer, tmp_path):
    directory = tmp_path / "private" / "case"
    shutil.copy(save_image(directory / "a.png", FORGED), directory / os.fsdecode(b"caf\xe9.png"))
    (directory / "loop.png").symlink_to("loop.png")
    names = b"a.png", b"caf\xe9.png", b"loop.png", b"a.png/\tb.png", b"x" * 300
    lines = [*(os.fsencode(directory) + b"/" + name for name in names), rb"C:\private\case\b.png"]
    (tmp_path / "list.txt").write_bytes(b"\n".join(lines))
    counts = forgedeploy.locate(stub_localizer, tmp_path / "list.txt", tmp_path / "out", csv=True)
    assert (counts["flagged"], counts["errors"]) == (2, 4)
    assert "private" not in (tmp_path / "out" / "results.csv").read_text()
    assert not any("private" in f"{row['name']} {row['error']}" for row in read_result_rows(tmp_path / "out"))
