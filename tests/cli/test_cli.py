"""Test the command line's imports, exit codes and argument validation."""

import json
import os
import shlex

import click
import pytest

import forgedeploy
from forgedeploy.cli import main
from tests.helpers import run_cli, run_python


def test_help_imports_no_heavy_dependencies():
    code = "import sys; from forgedeploy.cli import main; main(['--help'], standalone_mode=False); print(*sys.modules)"
    assert not {"numpy", "torch", "rich", "cv2"} & set(run_python(code).split())


def test_every_public_name_resolves():
    assert all(getattr(forgedeploy, name) for name in dir(forgedeploy))


def test_doctor_lists_backends():
    assert json.loads(run_cli("doctor", "--json").stdout)["backends"]["openvino"] is None
    assert "onnxruntime-cuda" in run_cli("doctor").stdout


@pytest.mark.parametrize(
    ("arguments", "exit_code", "message"),
    [
        ("build --batch 4,2,1", 2, "MIN,OPT,MAX"),
        ("build --limit fliped_pixels=1", 2, "Did you mean 'flipped_pixels'"),
        ("build --limit flipped_pixels=nan", 2, "from 0 to 1"),
        ("train --model dfst --data .", 2, "dfst-unet"),
        ("train --model fltnet --data absent", 1, "does not exist"),
        ("locate absent a.jpg", 1, "absent does not exist"),
        ("export absent", 2, "--out"),
        ("verify .", 1, "no manifest.json"),
    ],
)
def test_invalid_invocation_reports_exit_code_and_message(tmp_path, monkeypatch, arguments, exit_code, message):
    monkeypatch.chdir(tmp_path)
    result = run_cli(*arguments.split())
    assert (result.exit_code, result.stdout) == (exit_code, "") and message in result.stderr
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "arguments",
    [
        "inspect restricted",
        "inspect restricted/model.safetensors",
        "data check restricted/photos",
        "synth restricted/photos --out output",
        "import restricted/weights.pth --model fltnet --out output.safetensors",
        "train --model fltnet --data . --recipe restricted/recipe.toml",
        "train --model dfst-unet-small --data DATA --pretrained restricted/swin.safetensors",
    ],
)
def test_unreadable_directory_reports_permission_error(tmp_path, monkeypatch, dataset, arguments):
    def stat(path, real_stat=os.stat, **options):
        if str(path).startswith("restricted/"):  # File permissions have no effect if the tests run as root.
            raise PermissionError(13, "Permission denied", str(path))
        return real_stat(path, **options)

    monkeypatch.chdir(tmp_path)
    (tmp_path / "restricted").mkdir()
    monkeypatch.setattr(os, "stat", stat)
    result = run_cli(*arguments.replace("DATA", str(dataset)).split())
    assert result.exit_code == 1 and "Permission denied" in result.stderr


def test_symlink_loop_is_reported_as_missing(tmp_path):
    (loop := tmp_path / "loop").symlink_to(loop)
    assert "does not exist" in run_cli("inspect", loop).stderr


REQUIRED_ARGUMENTS = {
    "train": "--model fltnet-small --data absent",
    "locate": "absent absent.jpg",
    "eval": "absent --data absent",
    "synth": "absent --out new",
    "export": "absent",
    "calibrate": "absent --data absent --out new",
    "compress": "absent --data absent --out new",
    "import": "absent --model fltnet --out new",
} | dict.fromkeys(("verify", "bench", "serve"), "absent")


@pytest.mark.parametrize(
    "arguments",
    [
        "eval absent --data absent --against ''",
        "eval '' --data absent --against absent",
        "bench absent --against ''",
        "bench absent --baseline ''",
        "train --model fltnet --data absent --init ''",
        "data check ''",
    ],
)
def test_empty_string_is_a_usage_error(arguments):
    result = run_cli(*shlex.split(arguments))
    assert result.exit_code == 2 and "the value is empty" in result.stderr


NUMERIC_OPTIONS = [
    (name, option.opts[0])
    for name, command in main.commands.items()
    for option in command.params
    if isinstance(option.type, click.types.IntParamType | click.types.FloatParamType)
] + [("bench", "--batch-sizes"), ("build", "--batch")]


@pytest.mark.parametrize("value", ["nan", "inf", "-1", str(2**64)])
@pytest.mark.parametrize(("command", "option"), NUMERIC_OPTIONS)
def test_numeric_options_reject_invalid_values(tmp_path, monkeypatch, command, option, value):
    monkeypatch.chdir(tmp_path)
    result = run_cli(command, *REQUIRED_ARGUMENTS.get(command, "").split(), option, value)
    assert result.exit_code == 2 and list(tmp_path.iterdir()) == [], result.stderr
