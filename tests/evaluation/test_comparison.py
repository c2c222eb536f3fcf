"""Test the paired comparison of two models and the `--min` and `--max` limits of `eval`."""

import json

import pytest

import forgedeploy
from forgedeploy.models.checkpoint import Checkpoint
from tests.helpers import run_cli, write_dataset


def test_eval_compares_models_pairwise_and_enforces_limits(checkpoint, tmp_path):
    data, degraded = write_dataset(tmp_path / "data", 12, 8, size=150), Checkpoint.load(checkpoint)
    degraded.network.head.bias.data -= 30
    degraded.save(degraded_path := tmp_path / "degraded")
    base_arguments = "eval", checkpoint, "--data", data, "--backend", "pytorch"
    cli_result = run_cli(
        *base_arguments,
        "--against",
        degraded_path,
        "--min",
        "pixel_f1_change=0.05",
        "--max",
        "false_alarm_rate=1",
        "--json",
    )
    result = json.loads(cli_result.stdout)
    change, flipped = result["against"]["changes"]["pixel_f1"], result["against"]["flipped"]
    assert cli_result.exit_code == 0 and 0 < change["low"] < change["value"] == pytest.approx(result["pixel_f1"])
    assert [record["image"] for record in flipped] == [row["image"] for row in result["images"] if row["flagged"]] != []
    self_comparison = forgedeploy.evaluate(checkpoint, data, against=checkpoint, backend="pytorch")["against"]
    assert {value for estimate in self_comparison["changes"].values() for value in estimate.values()} == {
        0
    } and self_comparison["flipped"] == []
    cli_result = run_cli(
        *base_arguments, "--against", degraded_path, "--min", "pixel_f1=0.999", "--max", "detection_rate_change=0"
    )
    assert (
        cli_result.exit_code == 1
        and cli_result.stdout.count("MISSED") == 2
        and "flagged only by this model" in cli_result.stdout
    )
    for limit, message in (
        ("image_acu=0.8", "'image_auc'"),
        ("image_auc=80", "from 0 to 1"),
        ("image_auc_change=0", "--against"),
    ):
        assert (cli_result := run_cli(*base_arguments, "--min", limit)).exit_code == 2 and message in cli_result.stderr


def test_limit_on_undefined_metric_is_a_violation(bundle, tmp_path):
    cli_result = run_cli("eval", bundle, "--data", write_dataset(tmp_path, 3, 0, size=150), "--min", "image_auc=0")
    assert cli_result.exit_code == 1 and "cannot be measured" in cli_result.stdout
