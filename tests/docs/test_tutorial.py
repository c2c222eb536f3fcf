"""Run the tutorial's commands and the programs in examples/ verbatim."""

import sys

import pytest
from PIL import Image

from tests.docs.tutorial import TUTORIAL_PATH, is_same_output, regenerate_page, run_command, run_page
from tests.helpers import ROOT


@pytest.mark.parametrize(
    ("actual", "is_same"),
    [
        ("4 flagged, F1 0.70, 7.9% marked, in 2.5 s on openvino (fp32).", True),
        ("4 flagged, F1 0.72, 6.0% marked, in 31 s on tensorrt-rtx (fp16).", True),
        ("3 flagged, F1 0.70, 7.9% marked, in 2.5 s on openvino (fp32).", False),
        ("4 flagged, F1 0.73, 7.9% marked, in 2.5 s on openvino (fp32).", False),
        ("4 flagged, F1 0.70, 5.0% marked, in 2.5 s on openvino (fp32).", False),
        ("4 flagged, F1 nan, 7.9% marked, in 2.5 s on openvino (fp32).", False),
        ("4 skipped, F1 0.70, 7.9% marked, in 2.5 s on openvino (fp32).", False),
    ],
)
def test_output_comparison_masks_only_timings_and_backend(actual, is_same):
    assert is_same_output("4 flagged, F1 0.70, 7.9% marked, in 2.5 s on openvino (fp32).", actual, 0.02) == is_same


def test_regeneration_replaces_only_output_blocks(tmp_path):
    page = "Text\n```sh\nseq 3\n```\n```text last=2\n{}```\n```sh\necho 0.5\n```\n```text tolerance=0.1\n{}```\n"
    (path := tmp_path / "page.md").write_text(page.format("stale\n", ""))
    regenerate_page(path)
    assert path.read_text() == page.format("2\n3\n", "0.5\n")


@pytest.mark.slow
def test_tutorial_commands_print_documented_output(tmp_path):
    for block in run_page(TUTORIAL_PATH.read_text(), tmp_path):
        assert is_same_output(block.expected, block.actual, block.tolerance), (
            f"Expected:\n{block.expected}\nActual:\n{block.actual}\n"
            "If the change is intended, run `python -m tests.docs.tutorial`."
        )
    assert "forged-1.jpg" in (tmp_path / "results" / "report.html").read_text()
    mask_paths = (tmp_path / "forgedeploy-demo" / "results").glob("forged-*.mask.png")
    assert any(Image.open(mask_path).getbbox() for mask_path in mask_paths), (
        "every mask of the demo's forgeries is empty"
    )


def test_examples_match_localizer(bundle, localizer, image_directory, tmp_path):
    assert {path.name for path in (ROOT / "examples").glob("*.py")} == {
        "screen_folder.py",
        "crop_regions.py",
        "onnx_client.py",
        "http_client.py",
    }
    (image_directory / "notes.txt").write_text("not an image")
    stdout = run_command([sys.executable, ROOT / "examples" / "screen_folder.py", bundle, image_directory], tmp_path)
    scores = {line.split()[-1]: float(line.split()[0]) for line in stdout.splitlines()}
    assert scores == pytest.approx(
        {path.name: localizer.locate(path).score for path in image_directory.glob("*.jpg")}, abs=1e-3
    )
    run_command(
        [sys.executable, ROOT / "examples" / "crop_regions.py", bundle, image_directory / "f0.jpg", "crops"], tmp_path
    )
    largest_region = localizer.locate(image_directory / "f0.jpg").regions[0]
    assert Image.open(tmp_path / "crops" / "1.png").size == (largest_region.width, largest_region.height)
