import csv
import io
import json

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

import forgedeploy
from forgedeploy.cli import main
from forgedeploy.models.checkpoint import Checkpoint
from tests.helpers import read_directory, read_result_rows, run_cli


def read_csv_rows(directory):
    return list(csv.DictReader(io.StringIO((directory / "results.csv").read_text("utf-8-sig"))))


def test_threshold_is_recorded_and_determines_overlay_and_exit_code(bundle, localizer, image_directory, tmp_path):
    def run_locate(*options):
        cli_result = run_cli(
            "locate",
            bundle,
            image_directory / "f0.jpg",
            "--out",
            tmp_path / "out",
            "--fail-on-forged",
            "--csv",
            *options,
        )
        (row,) = read_result_rows(tmp_path / "out")
        max_overlay_difference = np.abs(
            np.asarray(Image.open(tmp_path / "out" / row["overlay"]), int) - Image.open(image_directory / "f0.jpg")
        ).max()
        assert float(read_csv_rows(tmp_path / "out")[0]["threshold"]) == row["threshold"]
        return (
            cli_result.exit_code,
            row["forged"],
            row["threshold"],
            max_overlay_difference > 90,
            "not known" in row["verdict"],
        )

    assert run_locate("--threshold", 0) == (1, True, 0, True, True)
    assert run_locate("--threshold", 1) == (0, False, 1, False, True) and "f0.jpg.photo.jpg" not in read_directory(
        tmp_path / "out"
    )
    assert run_locate() == (1, True, localizer.card.verdict.threshold, True, False)
    assert run_locate("--threshold", 0.01) == (1, True, 0.01, True, True)


@pytest.mark.slow
def test_fail_on_forged_rejects_model_without_threshold(image_directory, tmp_path):
    Checkpoint.create_untrained("fltnet-small").save(tmp_path / "c")
    cli_result = run_cli(
        "locate", tmp_path / "c", image_directory, "--out", tmp_path / "out", "--fail-on-forged", "--backend", "pytorch"
    )
    assert cli_result.exit_code == 2 and "could never fail" in cli_result.stderr


def test_manifest_columns_are_preserved_and_duplicates_get_rows(localizer, image_directory, tmp_path):
    lines = [
        "claim;Photo;score",
        "0007;photos\\f0.jpg;=1+1",
        f"8;{image_directory}/f1.jpg;b",
        "9;photos/f0.jpg;c",
        "10;missing.jpg;d",
        "11;;e",
    ]
    (tmp_path / "claims.csv").write_text("\r\n".join(lines), encoding="utf-8-sig")
    for expected_reused in (0, 3):
        counts = forgedeploy.locate(localizer, tmp_path / "claims.csv", output_directory := tmp_path / "out")
        assert (counts["photos"], counts["errors"], counts["reused"]) == (5, 2, expected_reused)
    assert read_result_rows(output_directory)[-1]["error"].startswith("claims.csv, line 6 has an empty image cell")
    assert [(row["claim"], row["input_score"]) for row in read_csv_rows(output_directory)][:3] == [
        ("'0007", "'=1+1"),
        ("'8", "b"),
        ("'9", "c"),
    ]
    assert (
        read_result_rows(output_directory)[0]["columns"] == {"claim": "0007", "score": "=1+1"}
        and read_result_rows(output_directory)[0]["score"] == read_result_rows(output_directory)[2]["score"]
    )
    assert (
        str(tmp_path)
        not in (output_directory / "report.html").read_text() + (output_directory / "results.csv").read_text()
    )


@pytest.mark.parametrize(
    "template", ["{}\n{}\n", "{}\r\n\r\n{}", "{}\0{}\0", "image\n{}\n{}\n", "id,image\n1,{}\n2,{}\n"]
)
def test_file_list_is_read_from_stdin(bundle, image_directory, monkeypatch, template):
    monkeypatch.chdir(image_directory)
    (image_directory / "f0.jpg").rename(image_directory / "photo.jpg")
    file_list = template.format("photo.jpg", "../photos/f1.jpg")
    cli_result = CliRunner().invoke(
        main, ["locate", str(bundle), "-", "--json"], input=file_list, catch_exceptions=False
    )
    assert (cli_result.exit_code, json.loads(cli_result.stdout)["photos"]) == (0, 2)
    assert [row["mask"] for row in read_result_rows(image_directory / "results")] == [
        "photo.jpg.mask.png",
        "photos/f1.jpg.mask.png",
    ]
