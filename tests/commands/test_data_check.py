"""Test the `data check` command."""

import pytest

import forgedeploy
from tests.data.test_formats import write_files
from tests.helpers import make_box_mask, make_image, run_cli, save_image


def test_check_reports_leakage_and_writes_contact_sheet(tmp_path):
    write_files(
        tmp_path / "train",
        {
            "images/a.png": make_image(1, 96, 128),
            "masks/a.png": make_box_mask(96, 128),
            "authentic/b.png": make_image(2),
        },
    )
    save_image(tmp_path / "test/authentic/copy.png", make_image(2))
    save_image(tmp_path / "test/authentic/resaved.jpg", make_image(1, 96, 128), quality=95)
    save_image(tmp_path / "test/authentic/new.png", make_image(3))
    report = forgedeploy.check_data([tmp_path / "train", tmp_path / "test"], tmp_path / "sheet.jpg")
    assert {leak["reason"]: leak["image"].rpartition("/")[2] for leak in report["leaks"]} == {
        "the same file": "copy.png",
        "looks alike": "resaved.jpg",
    }
    assert report["mask_area"]["median"] == pytest.approx(16 * 32 / (96 * 128))
    assert (
        "1 pairs and 1 authentic"
        in run_cli("data", "check", tmp_path / "train", "--sheet", tmp_path / "sheet.jpg").stdout
    )
    assert (tmp_path / "sheet.jpg").stat().st_size > 1000


def test_check_exits_with_1_on_skipped_image(tmp_path):
    write_files(tmp_path / "data", {"authentic/a.jpg": None, "images/b.jpg": None, "masks/other.png": None})
    result = run_cli("data", "check", tmp_path / "data", "--sheet", tmp_path / "sheet.jpg")
    assert result.exit_code == 1 and "1 skipped" in result.stdout
