import csv
import json
import os
import shutil
import subprocess
import time

import numpy as np
import pytest
from PIL import Image

import forgedeploy
from forgedeploy.errors import UsageError
from forgedeploy.utils.output_directory import lock_output_directory
from tests.helpers import COMMAND, make_image, read_directory, read_result_rows, run_cli, save_image

EDGE_CASE_NAMES = [
    "a.jpg",
    "a.png",
    "A.PNG",
    "sub/a.jpg",
    "=1+1.png",
    "<img src=x onerror=f()>.png",
    "line\nbreak.png",
    "é" * 120 + ".png",
    os.fsdecode(b"\xff.png"),
]


def get_mask_mtimes(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("*.mask.png")}


def test_cli_outputs_match_library_results(bundle, localizer, image_directory, tmp_path):
    assert run_cli("locate", bundle, image_directory, "--out", tmp_path / "out").exit_code == 0
    assert len(rows := read_result_rows(tmp_path / "out")) == 4
    for row in rows:
        result = localizer.locate(row["path"])
        assert (row["score"], row["forged"]) == (pytest.approx(result.score, abs=0.01), result.forged)
        mask, heatmap, overlay = (
            np.asarray(Image.open(tmp_path / "out" / row[kind])) for kind in ("mask", "heatmap", "overlay")
        )
        assert np.mean((mask > 0) != result.mask) < 0.01 and np.abs(heatmap / 255 - result.probability).max() < 0.02
        assert overlay.shape == (128, 128, 3)


def test_locate_handles_edge_case_names_and_invalid_files(bundle, tmp_path):
    input_directory, output_directory = tmp_path / "input", tmp_path / "input" / "out"
    for index, name in enumerate([*EDGE_CASE_NAMES, "../other/a.jpg", "scan.dat"]):
        save_image(input_directory / name, make_image(index, 40 + index, 50), format="PNG")
    (input_directory / "notes.txt").write_text("not an image")
    (input_directory / "truncated.jpg").write_bytes((input_directory / "a.jpg").read_bytes()[:300])
    original_contents = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for _ in range(2):  # The second run must not read the output of the first as input.
        cli_result = run_cli(
            "locate",
            bundle,
            input_directory,
            tmp_path / "other",
            input_directory / "a.jpg",
            tmp_path / "absent.jpg",
            "--out",
            output_directory,
            "--csv",
        )
        assert cli_result.exit_code == 1 and "truncated.jpg" in cli_result.stderr and "absent.jpg" in cli_result.stderr
        successful_rows = [row for row in read_result_rows(output_directory) if not row["error"]]
        assert (len(successful_rows), len(read_result_rows(output_directory))) == (11, 14)
    assert len({row["mask"].casefold() for row in successful_rows}) == 11
    assert all(Image.open(output_directory / row["mask"]).height == row["height"] for row in successful_rows)
    assert all(path.read_bytes() == content for path, content in original_contents.items())
    with (output_directory / "results.csv").open(encoding="utf-8-sig", newline="") as file:
        assert {"'=1+1.png", "line\nbreak.png"} <= {row["name"] for row in csv.DictReader(file)}


def test_resume_reuses_only_unchanged_images_with_complete_outputs(localizer, image_directory, tmp_path):
    output_directory = tmp_path / "out"
    forgedeploy.locate(localizer, image_directory, output_directory, outputs=["mask"])
    assert forgedeploy.locate(localizer, image_directory, output_directory)["reused"] == 0
    stat = (image_directory / "f0.jpg").stat()
    shutil.copy(image_directory / "f1.jpg", image_directory / "f0.jpg")
    os.utime(image_directory / "f0.jpg", ns=(stat.st_atime_ns, stat.st_mtime_ns))
    (output_directory / "f10.jpg.mask.png").unlink()
    assert forgedeploy.locate(localizer, image_directory, output_directory)["reused"] == 2
    assert (
        len(read_result_rows(output_directory)) == 4
        and (output_directory / "f0.jpg.mask.png").read_bytes() == (output_directory / "f1.jpg.mask.png").read_bytes()
    )


def test_rerun_preserves_previous_results(localizer, checkpoint, image_directory, tmp_path):
    forgedeploy.locate(localizer, image_directory, output_directory := tmp_path / "out", outputs=["overlay"])
    first_run_rows, output_images = (
        read_result_rows(output_directory),
        {name: data for name, data in read_directory(output_directory).items() if name.startswith("f")},
    )
    forgedeploy.locate(localizer, image_directory, output_directory, outputs=["mask"])
    assert all("mask" in row and "overlay" in row for row in read_result_rows(output_directory))
    assert forgedeploy.locate(checkpoint, image_directory, output_directory, backend="pytorch")["reused"] == 0
    (image_directory / "f1.jpg").unlink()
    assert forgedeploy.locate(localizer, image_directory / "f1.jpg", output_directory)["errors"] == 1
    assert (
        output_images.items() <= read_directory(output_directory).items()
        and len(read_result_rows(output_directory)) == 9
    )
    assert all(
        any(previous_row.items() <= row.items() for row in read_result_rows(output_directory))
        for previous_row in first_run_rows
    )
    assert len({row["overlay"] for row in read_result_rows(output_directory) if not row["error"]}) == 8


def test_report_contains_only_current_run_and_no_absolute_paths(localizer, tmp_path):
    for case in ("smith", "jones"):
        save_image(tmp_path / "cases" / case / f"{case}-car.png", make_image(len(case)))
        (tmp_path / "cases" / case / "truncated.jpg").write_text("junk")
        forgedeploy.locate(
            localizer, tmp_path / "cases" / case, output_directory := tmp_path / "out", csv=case == "smith"
        )
    for name in ("report.html", "results.csv"):
        text = (output_directory / name).read_text()
        assert "jones-car.png" in text and "truncated.jpg" in text and "smith" not in text and str(tmp_path) not in text
    assert all(
        row["verdict"] == str(localizer.card.verdict) for row in read_result_rows(output_directory) if not row["error"]
    )


def test_journal_has_row_for_every_file_and_page(bundle, localizer, tmp_path):
    pages = [Image.fromarray(make_image(seed)) for seed in range(2)]
    save_image((input_directory := tmp_path / "input") / "two.tif", pages[0], save_all=True, append_images=pages[1:])
    for name in ("image.gif", ".hidden.jpg", "@eaDir/thumb.jpg"):
        save_image(input_directory / name, make_image())
    (input_directory / "claim.pdf").write_text("%PDF-1.7")
    cli_result = run_cli("locate", bundle, input_directory, "--out", output_directory := tmp_path / "out")
    assert (
        cli_result.exit_code == 0
        and "3 photos" in cli_result.stdout
        and "3 other files not examined" in cli_result.stdout
    )
    rows = {(row["name"], row["page"]): row for row in read_result_rows(output_directory)}
    assert {name for (name, _), row in rows.items() if row["passed_over"]} == {".hidden.jpg", "@eaDir", "claim.pdf"}
    assert "claim.pdf" in (output_directory / "report.html").read_text()
    for page_number, page_image in enumerate(pages, 1):
        assert rows["two.tif", page_number]["score"] == pytest.approx(localizer.locate(page_image).score, abs=1e-3)
        assert (output_directory / f"two.tif.page{page_number}.mask.png").exists()


def test_unreadable_directory_yields_error_row_without_aborting(localizer, image_directory, tmp_path, monkeypatch):
    def mock_scandir(path, original_scandir=os.scandir):
        # Mocked, because the tests may run as root, which ignores permissions.
        if os.path.basename(path) == "locked":
            raise PermissionError(13, "Permission denied", path)
        return original_scandir(path)

    (image_directory / "locked").mkdir()
    monkeypatch.setattr(os, "scandir", mock_scandir)
    counts = forgedeploy.locate(localizer, image_directory, tmp_path / "out")
    assert (counts["photos"], counts["errors"]) == (5, 1)
    assert "Permission denied" in read_result_rows(tmp_path / "out")[-1]["error"]


def test_killed_run_resumes_from_journal(bundle, dataset, tmp_path):
    output_directory = tmp_path / "out"
    with subprocess.Popen([*COMMAND, "locate", bundle, dataset, "--out", output_directory]) as process:
        while process.poll() is None and len(get_mask_mtimes(output_directory)) < 20:
            time.sleep(0.005)
        process.kill()
    lines = (output_directory / "results.jsonl").read_text().splitlines(keepends=True)
    (output_directory / "results.jsonl").write_text("".join(lines[:-1]) + lines[-1][:40])
    completed_mtimes = {
        path: path.stat().st_mtime_ns for path in (output_directory / json.loads(line)["mask"] for line in lines[:-1])
    }
    assert forgedeploy.locate(bundle, dataset, output_directory)["reused"] == len(completed_mtimes) < 280
    assert (
        len(read_result_rows(output_directory))
        == len({row["path"] for row in read_result_rows(output_directory)})
        == len(get_mask_mtimes(output_directory))
        == 280
    )
    assert completed_mtimes.items() <= get_mask_mtimes(output_directory).items()


def test_unsafe_output_directories_are_rejected(localizer, image_directory, tmp_path):
    save_image(tmp_path / "foreign" / "f0.jpg.mask.png", make_image())
    for output_directory in (image_directory, tmp_path, tmp_path / "foreign"):
        with pytest.raises(UsageError):
            forgedeploy.locate(localizer, image_directory, output_directory)
    with lock_output_directory(tmp_path / "busy", "locate"), pytest.raises(UsageError, match="Another"):
        forgedeploy.locate(localizer, image_directory, tmp_path / "busy")
