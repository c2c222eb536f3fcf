"""Test the `inspect` command."""

import json

import forgedeploy
from forgedeploy.models.checkpoint import Checkpoint
from tests.helpers import ROOT, run_cli, run_python


def test_inspect_describes_models_without_torch(checkpoint, bundle):
    code = "import sys, json, forgedeploy; sys.modules['torch'] = None\n"
    code += "print(json.dumps(forgedeploy.inspect(*sys.argv[1:])))"
    comparison = json.loads(run_python(code, checkpoint, bundle))
    first, second = comparison["models"]
    assert (first["kind"], second["precision"], second["built_from"]) == ("checkpoint", "fp16", first["identity"])
    assert first["seen_photos"]["trained"] == second["seen_photos"]["trained"] == 180
    assert (
        comparison["relation"] == "The bundle was built from this checkpoint."
        and "preprocessing.size" not in comparison["differences"]
    )
    assert (
        "aims at 5%" in run_cli("inspect", bundle).stdout
        and forgedeploy.inspect(ROOT / "tests/formats/1/bundle")["format"] == 1
    )


def test_inspect_reports_differences_between_checkpoints(checkpoint, tmp_path):
    modified = Checkpoint.load(checkpoint)
    modified.network.head.bias.data += 0.25
    modified.card = modified.card.with_threshold(0.125)
    modified.save(tmp_path / "other")
    stdout = run_cli("inspect", checkpoint, tmp_path / "other").stdout
    assert "calibration.threshold" in stdout and "0.125" in stdout and "by at most 0.25, in head.bias" in stdout
    assert forgedeploy.inspect(checkpoint, checkpoint.parent)["differences"] == {}
