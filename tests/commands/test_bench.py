"""Test the `bench` command."""

import json

import pytest

import forgedeploy
from forgedeploy.models.checkpoint import Checkpoint
from forgedeploy.utils.files import encode_json
from forgedeploy.utils.output_directory import get_producer_tag, write_file
from tests.helpers import run_cli


def test_bench_writes_baseline_and_detects_regression(bundle, tmp_path):
    base_arguments = "bench", bundle, "--seconds", 0.2, "--batch-sizes", "1,3"
    cli_result = run_cli(*base_arguments, "--out", path := tmp_path / "b.json", "--plot", tmp_path / "b.png")
    assert cli_result.exit_code == 0 and "engine, batch 3" in cli_result.stdout
    assert (tmp_path / "b.png").read_bytes().startswith(b"\x89PNG")
    result = json.loads(path.read_text())
    assert list(result["stages_ms"]) == ["decode", "prepare", "infer", "write"]
    faster_ratios = {name: ratio / 1000 for name, ratio in result["ratios"].items()}
    path.unlink()
    write_file(path, "bench", encode_json(result | {"ratios": faster_ratios, "made_by": get_producer_tag("bench")}))
    faster_baseline = path.read_bytes()
    cli_result = run_cli(*base_arguments, "--baseline", path, "--out", path)
    assert (
        cli_result.exit_code == 1 and "REGRESSION: locate" in cli_result.stdout and path.read_bytes() == faster_baseline
    )
    for corrupt_json in ("{}", "[" * 100_000, json.dumps(result | {"ratios": {"locate": float("inf")}})):
        path.write_text(corrupt_json)
        assert run_cli(*base_arguments, "--baseline", path).exit_code == 2


def test_bench_fails_on_incomparable_baseline(bundle, tmp_path):
    base_arguments = "bench", bundle, "--seconds", 0.05, "--tolerance", 10
    result = json.loads(run_cli(*base_arguments, "--batch-sizes", "1", "--json").stdout)
    for overrides, batch_sizes, exit_code in (({}, "1", 0), ({}, "2", 1), ({"machine": "another kind"}, "1", 1)):
        (path := tmp_path / "b.json").write_text(json.dumps(result | overrides))
        cli_result = run_cli(*base_arguments, "--batch-sizes", batch_sizes, "--baseline", path)
        assert (cli_result.exit_code, "No regression" in cli_result.stdout) == (exit_code, not exit_code)


def test_bench_against_enforces_min_speedup(bundle, tmp_path):
    Checkpoint.create_untrained("fltnet").save(large_model_path := tmp_path / "large")
    result = forgedeploy.bench(bundle, against=large_model_path, min_speed_up=1.5, batches=[1], seconds=0.05)["against"]
    assert result["misses"] == [] and result["work"]["batch 1"]["speed_up"] > 1.5
    cli_result = run_cli(
        "bench", bundle, "--against", bundle, "--min-speed-up", 100, "--batch-sizes", 1, "--seconds", 0.05
    )
    assert cli_result.exit_code == 1 and "MISSED: batch 1" in cli_result.stdout


@pytest.mark.parametrize("backend", ["openvino", "onnxruntime", "pytorch"])
def test_profile_reports_latency_per_layer(checkpoint, backend):
    layers = forgedeploy.bench(checkpoint, profile=True, batches=[1], seconds=0.02, backend=backend)["profile"]
    assert sum(layer["share"] for layer in layers) == pytest.approx(1) and layers[0]["ms"] >= layers[-1]["ms"] > 0
    assert any(layer["layer"].startswith("decoder.2") for layer in layers)
