"""Test the `train` command."""

import json
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import pytest
import torch
from safetensors import SafetensorError
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import forgedeploy
from forgedeploy.data.formats import read_dataset
from forgedeploy.errors import ArtefactError, DataError, TrainingError, UsageError
from forgedeploy.models.checkpoint import Checkpoint
from forgedeploy.training import initialization, run_directory
from forgedeploy.training.distributed import DistributedContext
from forgedeploy.training.recipe import DEFAULT_SCALING, load_recipe
from forgedeploy.training.tensorboard_writer import TensorBoardWriter
from forgedeploy.utils.checkpoint_file import read_header
from forgedeploy.utils.output_directory import lock_output_directory
from tests.helpers import make_image, read_directory, run_cli, run_python, save_image, write_dataset

TINY_ARCHITECTURE = {"size": 56, "heads": [1, 2], "drop_path": 0.0}
FAST_SETTINGS = {
    "architecture": TINY_ARCHITECTURE,
    "max_steps": 6,
    "batch_size": 4,
    "validations": 1,
    "precision": "fp32",
    "device": "cpu",
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("data"), 10, 6, size=80)


def train_tiny_model(data, output_directory, recipe="paper", **overrides):
    return forgedeploy.train("dfst-unet-small", data, output_directory, recipe, **FAST_SETTINGS | overrides)


def compute_weight_distance(first_path, second_path):
    """Return the mean absolute difference between the parameters of the checkpoints `first_path` and `second_path`."""
    first, second = (
        torch.cat([parameter.flatten() for parameter in Checkpoint.load(path).network.parameters()])
        for path in (first_path, second_path)
    )
    return (first - second).abs().mean().item()


def test_training_learns_and_logs_to_tensorboard(checkpoint):
    scores = read_header(checkpoint)["training"]["validation"]
    assert scores["pixel_auc"] > 0.8 and scores["pixel_f1"] > 0.2
    tags = EventAccumulator(str(checkpoint.parent / "tensorboard")).Reload().Tags()
    assert {"train/loss", "validation/pixel_f1"} <= set(tags["scalars"]) and tags["images"]


@pytest.mark.slow
def test_killed_run_resumes_to_identical_weights(data, tmp_path):
    settings = FAST_SETTINGS | {
        "architecture": TINY_ARCHITECTURE | {"drop_path": 0.2, "training_keys": 16},
        "max_steps": 9,
    }
    uninterrupted = train_tiny_model(data, tmp_path / "uninterrupted", "small-data", **settings)
    code = f"""
import os, signal, sys, forgedeploy
from forgedeploy.training import train_step, trainer
trainer.SECONDS_BETWEEN_SAVES, step = 0, train_step.TrainStep.step
train_step.TrainStep.step = lambda *args: os.kill(os.getpid(), signal.SIGKILL) if args[2] == 5 else step(*args)
forgedeploy.train("dfst-unet-small", *sys.argv[1:], "small-data", **{settings})
"""
    assert subprocess.run([sys.executable, "-c", code, data, tmp_path / "killed"]).returncode == -9
    with pytest.raises(UsageError, match="--resume"):
        train_tiny_model(data, tmp_path / "killed", "small-data", **settings)
    with pytest.raises(UsageError, match="a different seed"):
        train_tiny_model(data, tmp_path / "killed", "small-data", resume=True, seed=1, **settings)
    assert (
        compute_weight_distance(
            train_tiny_model(data, tmp_path / "killed", "small-data", resume=True, **settings), uninterrupted
        )
        == 0
    )


@pytest.mark.slow
def test_gradient_accumulation_and_two_processes_match_single_pass(data, tmp_path):
    single_pass = train_tiny_model(data, tmp_path / "one")
    reference_distance = compute_weight_distance(single_pass, train_tiny_model(data, tmp_path / "other", batch_size=2))
    assert (
        compute_weight_distance(single_pass, train_tiny_model(data, tmp_path / "accumulated", accumulate=3))
        < reference_distance / 100
    )
    (tmp_path / "r.toml").write_text('validations = 1\nprecision = "fp32"\n[architecture]\nsize = 56\nheads = [1, 2]')
    torchrun_arguments = (
        "--nproc-per-node",
        2,
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "127.0.0.1:0",
        "--local-addr",
        "127.0.0.1",
        "-m",
        "forgedeploy",
        "train",
    )
    train_arguments = (
        "--model",
        "dfst-unet-small",
        "--data",
        data,
        "--recipe",
        tmp_path / "r.toml",
        "--max-steps",
        6,
        "--batch-size",
        4,
    )
    stdout = run_python(
        "from torch.distributed.run import main; main()",
        *torchrun_arguments,
        *train_arguments,
        "--device",
        "cpu",
        "--out",
        tmp_path / "two",
        timeout=200,
    )
    assert stdout.count("Wrote") == 1
    assert compute_weight_distance(single_pass, tmp_path / "two" / "best.safetensors") < reference_distance / 100


@pytest.mark.skipif(sys.platform != "linux", reason="other platforms need a __main__ guard")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_loader_workers_do_not_rerun_main_script(data, tmp_path, monkeypatch):
    expected_checkpoint = train_tiny_model(data, tmp_path / "no-workers", max_steps=2)
    (script_path := tmp_path / "script.py").write_text("raise SystemExit('a worker ran the script')")
    (main_module := ModuleType("__main__")).__file__ = str(script_path)
    monkeypatch.setitem(sys.modules, "__main__", main_module)
    monkeypatch.setattr(DistributedContext, "get_loader_worker_count", lambda _: 1)
    assert compute_weight_distance(train_tiny_model(data, tmp_path / "workers", max_steps=2), expected_checkpoint) == 0


def test_non_finite_loss_aborts_training(data, tmp_path):
    with pytest.raises(TrainingError, match="not finite"):
        train_tiny_model(data, tmp_path, learning_rate=1e30)
    assert not (tmp_path / "best.safetensors").exists()


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_weights_are_close_to_fp32(data, tmp_path, precision):
    mixed, fp32 = (train_tiny_model(data, tmp_path / name, precision=name, max_steps=2) for name in (precision, "fp32"))
    assert 0 < compute_weight_distance(mixed, fp32) < 3e-4


def test_fine_tuning_requires_init_and_extends_lineage(data, tmp_path):
    with pytest.raises(UsageError, match="--init"):
        train_tiny_model(data, tmp_path / "none", "fine-tune")
    first = train_tiny_model(data, tmp_path / "first", seed=5)
    tuned = train_tiny_model(
        write_dataset(tmp_path / "more", 12, 0, size=90), tmp_path / "tuned", "fine-tune-coverage", init=first
    )
    assert 0 < compute_weight_distance(first, tuned) < 1e-3
    assert Checkpoint.load(tuned).lineage.trained > Checkpoint.load(first).lineage.trained
    assert len((tmp_path / "tuned" / "test.csv").read_text().splitlines()) == 1 + 3


@pytest.mark.slow
def test_time_limit_shortens_schedule(data, tmp_path):
    training = read_header(train_tiny_model(data, tmp_path, max_steps=None, epochs=10**6, minutes=0.02))["training"]
    assert training["step"] == training["steps"] < 1000


@pytest.mark.slow
def test_tiled_model_trains_on_authentic_images_only(tmp_path):
    data = write_dataset(tmp_path / "data", 0, 8, size=200)
    result = run_cli(
        "train",
        "--model",
        "fltnet-small",
        "--data",
        data,
        "--out",
        tmp_path / "run",
        "--recipe",
        "full-resolution",
        "--max-steps",
        2,
        "--batch-size",
        2,
    )
    assert result.exit_code == 0 and "No verdicts" in result.stdout
    forgedeploy.build(tmp_path / "run" / "best.safetensors", "fp32", data, tmp_path / "bundle", gate_photos=2)
    assert forgedeploy.load(tmp_path / "bundle").locate(make_image(0, 150, 400)).raw.shape == (150, 400)


def test_train_rejects_directory_with_foreign_files(data):
    with pytest.raises(UsageError, match="did not write"):
        train_tiny_model(data, data, resume=True)


def test_resume_leaves_finished_run_unchanged(data, tmp_path):
    train_tiny_model(data, tmp_path)
    (tmp_path / "resume.state").unlink()
    before = read_directory(tmp_path)
    assert (
        train_tiny_model(data, tmp_path, resume=True) == tmp_path / "best.safetensors"
        and read_directory(tmp_path) == before
    )


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("resume.state", None, "is missing"),
        ("resume.state", b"truncated", "is corrupt"),
        ("run.json", b'{"model": "dfst', "is corrupt"),
        ("run.json", b"[" * 100_000, "is corrupt"),
        ("run.json", None, "is missing"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_unresumable_run_preserves_checkpoint(data, tmp_path, monkeypatch, name, content, message):
    monkeypatch.setattr(run_directory.RunDirectory, "end", lambda _: None)  # Simulate a kill after a validation.
    checkpoint_bytes = train_tiny_model(data, tmp_path, max_steps=1).read_bytes()
    (tmp_path / name).write_bytes(content) if content else (tmp_path / name).unlink()
    with pytest.raises(ArtefactError, match=f"{message}.*--init"):
        train_tiny_model(data, tmp_path, max_steps=1, resume=True)
    assert (tmp_path / "best.safetensors").read_bytes() == checkpoint_bytes


def test_run_resumes_after_recipe_gains_keys_and_default_scaling_changes(data, tmp_path, monkeypatch):
    monkeypatch.setattr(run_directory.RunDirectory, "end", lambda _: None)
    train_tiny_model(data, tmp_path, max_steps=1, scaling="halving")
    saved_settings = json.loads((tmp_path / "run.json").read_text())
    del saved_settings["benign_edits"], saved_settings["large_images"]
    with run_directory.lock_output_directory(tmp_path, "train") as output_directory:
        output_directory.write("run.json", json.dumps(saved_settings).encode())
    monkeypatch.setattr(initialization, "DEFAULT_SCALING", "area")
    monkeypatch.setattr("forgedeploy.commands.train.get_default_scaling", lambda _: "halving")
    with pytest.raises(UsageError, match="a different benign_edits"):
        train_tiny_model(data, tmp_path, max_steps=1, resume=True, benign_edits=0.5)
    train_tiny_model(data, tmp_path, max_steps=1, resume=True)
    assert json.loads((tmp_path / "run.json").read_text())["scaling"] == "halving"


@pytest.mark.parametrize(
    ("init_scaling", "recipe_scaling", "expected_scaling"),
    [
        ("area", None, "area"),
        ("area", "halving", "halving"),
        ("halving", "area", "area"),
        ("halving", None, DEFAULT_SCALING),
    ],
)
def test_explicit_scaling_overrides_init_checkpoint(init_scaling, recipe_scaling, expected_scaling):
    checkpoint = None
    for scaling in (init_scaling, recipe_scaling):
        recipe = load_recipe("dfst-unet-small", architecture=TINY_ARCHITECTURE, scaling=scaling)
        checkpoint = initialization.create_initial_checkpoint("dfst-unet-small", recipe, checkpoint)
    assert checkpoint.card.preprocessing.scaling == expected_scaling


def test_train_rejects_locked_directory(data, tmp_path):
    with lock_output_directory(tmp_path, "train"), pytest.raises(UsageError, match="Another command"):
        train_tiny_model(data, tmp_path, resume=True)


def test_full_disk_is_reported_and_run_resumes(data, tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise SafetensorError("Error while serializing: I/O error: No space left on device (os error 28)")

    with monkeypatch.context() as patch:
        patch.setattr(run_directory, "save_file", raise_disk_full)
        with pytest.raises(TrainingError, match=r"No space left.*--resume"):
            train_tiny_model(data, tmp_path)
    assert train_tiny_model(data, tmp_path, resume=True).exists()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_tensorboard_writer_reports_full_disk(tmp_path):
    writer = TensorBoardWriter(tmp_path, 1)
    (event_file,) = tmp_path.iterdir()
    event_file.unlink()
    event_file.symlink_to("/dev/full")
    with pytest.raises(TrainingError, match="No space left"):
        writer.add_scalars(1, "train", {"loss": 1.0})


def test_fine_tuning_test_split_excludes_training_images(tmp_path):
    data = write_dataset(tmp_path / "data", 30, 0, size=64)
    first = train_tiny_model(data, tmp_path / "first", validation=0.5, max_steps=1)
    train_tiny_model(data, tmp_path / "second", init=first, seed=7, test=0.3, max_steps=1)
    test_digests = {sample.digest for sample in read_dataset(tmp_path / "second" / "test.csv").samples}
    assert len(test_digests) >= 4 and not test_digests & Checkpoint.load(first).lineage.trained


def test_resaved_training_images_count_as_seen_after_fine_tuning(data, tmp_path):
    first = train_tiny_model(data, tmp_path / "first", max_steps=1)
    other_data = write_dataset(tmp_path / "other", 0, 30, size=64)
    tuned = train_tiny_model(other_data, tmp_path / "tuned", init=first, max_steps=1)
    for sample in read_dataset(tmp_path / "first" / "train.csv").samples:
        if sample.forged:
            image, mask = sample.read()
            save_image(tmp_path / "copies" / "images" / sample.image.name, image, quality=85)
            save_image(tmp_path / "copies" / "masks" / f"{sample.image.stem}.png", mask)
    with pytest.raises(DataError, match=r"(\d+) of the \1 images were used for training"):
        forgedeploy.evaluate(tuned, tmp_path / "copies", backend="pytorch")


def test_saved_weights_are_exponential_moving_average(data, tmp_path):
    from safetensors.torch import load_file

    averaged = Checkpoint.load(train_tiny_model(data, tmp_path, average=0.9, max_steps=1, learning_rate=0.01)).network
    torch.manual_seed(0)
    initial_network, final_state = (
        forgedeploy.models.create("dfst-unet-small", **TINY_ARCHITECTURE),
        load_file(tmp_path / "resume.state"),
    )
    torch.testing.assert_close(
        averaged.head.weight, 0.1 * initial_network.head.weight + 0.9 * final_state["network/head.weight"]
    )
