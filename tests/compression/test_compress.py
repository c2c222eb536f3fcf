"""Tests of pruning, distillation and the `compress` command."""

import copy
import json
import shutil

import numpy as np
import pytest
import torch

import forgedeploy
from forgedeploy.compression import dfst_unet_pruning, fltnet_pruning
from forgedeploy.errors import UsageError
from forgedeploy.loading import open_model
from forgedeploy.training import trainer
from forgedeploy.training.distillation import Teacher, capture_features
from tests.helpers import run_cli, write_dataset
from tests.networks import create_exporter, create_perturbed_network


def predict(network, x):
    return network(x)


def test_zero_importance_units_are_pruned_first_and_output_is_preserved():
    network, x = create_perturbed_network("dfst-unet-small", size=56, heads=(1, 2)), torch.randn(2, 3, 56, 56)
    with torch.no_grad():
        network.detail.stages[0][1].attn.proj.weight.zero_()
        network.detail.stages[0][1].attn.proj.bias.zero_()
        network.rgb.stages[1][0].mlp.fc1.weight[64:] = 0  # The bias must absorb these units' constant output.
        expected = network(x)
    cost_model = dfst_unet_pruning.CostModel(network)
    dfst_unet_pruning.prune(network, cost_model, np.array([1, 0.93]), predict, [x])
    assert network.config.narrowed == {"detail.stages.0.1.attn": 0, "rgb.stages.1.0.mlp": 64}
    torch.testing.assert_close(network(x), expected, atol=1e-4, rtol=0)
    dfst_unet_pruning.prune(network, cost_model, np.array([0.5, 0.6]), predict, [x])
    assert (cost_model.compute_cost_ratios(network) <= (0.5, 0.6)).all() and not any(
        hidden_width % 32 for hidden_width in network.config.narrowed.values()
    )


@pytest.mark.parametrize("architecture", [{}, {"attention": "none"}], ids=str)
def test_fltnet_pruning_retains_nonzero_channels(architecture):
    network, x = create_perturbed_network("fltnet-small", **architecture), torch.randn(1, 3, 128, 128)
    torch.testing.assert_close(fltnet_pruning.prune_channels(copy.deepcopy(network), 1)(x), network(x))
    with torch.no_grad():
        for layer in (network.conv1, network.conv2, network.conv3, *(block.norm for block in network.decoder)):
            layer.weight[::2], layer.bias[::2] = 0, 0
    pruned = fltnet_pruning.prune_channels(network, 0.25)
    assert pruned.config.widths == (8, 16, 32) and pruned(x).shape == (1, 1, 128, 128)
    if architecture:
        torch.testing.assert_close(pruned(x), network(x), atol=1e-4, rtol=0)


def test_distillation_loss_increases_with_student_perturbation():
    teacher, x = Teacher(create_perturbed_network("dfst-unet-small", size=56, heads=(1, 2))), torch.randn(2, 3, 56, 56)

    def compute_distillation_loss(noise_scale):
        student = copy.deepcopy(teacher.network)
        student.fuse[1].mix.weight.data += noise_scale * torch.randn_like(student.fuse[1].mix.weight)
        with capture_features(student) as features:
            logits = student(x)
        assert list(features) == ["fuse.0", "fuse.1", "decoder.0"]
        return teacher.compute_loss(x, logits, features).item()

    assert compute_distillation_loss(0) < compute_distillation_loss(0.05) < compute_distillation_loss(0.5)


def test_compress_on_unlabeled_images_writes_buildable_checkpoint(checkpoint, tmp_path, monkeypatch):
    shutil.move(
        write_dataset(tmp_path / "data", 0, 150, size=100) / "authentic", image_directory := tmp_path / "photos"
    )
    monkeypatch.setattr(trainer, "estimate_step_budget", lambda *_: 40)
    # After 40 steps the student is still at chance. This test is about which images calibrate its threshold.
    monkeypatch.setattr("forgedeploy.evaluation.chance_test._CHANCE_AUC", 0.0)
    command = (
        "compress",
        checkpoint,
        "--data",
        image_directory,
        "--out",
        tmp_path / "run",
        "--minutes",
        0.01,
        "--device",
        "cpu",
    )
    report = json.loads(run_cli(*command, "--json").stdout)
    assert report["after"]["parameters"] < 0.33 * report["before"]["parameters"] and report["synthetic"] == 44
    compressed = open_model(tmp_path / "run")
    assert compressed.card.verdict.photos == 44 and compressed.lineage.trained > open_model(checkpoint).lineage.trained
    assert forgedeploy.evaluate(tmp_path / "run", tmp_path / "run/test.csv")["left_out"] == 0
    assert forgedeploy.build(tmp_path / "run", out=tmp_path / "b", gate_photos=2).passed
    assert "already contains a run" in run_cli(*command).stderr
    assert (
        "Latency, ms" in run_cli(*command, "--resume").stdout
        and open_model(tmp_path / "run").identity == compressed.identity
    )


@pytest.mark.slow
def test_pruned_dfst_unet_supports_resume_build_and_fine_tuning(tmp_path, monkeypatch):
    create_exporter("dfst-unet-small").checkpoint.save(original_path := tmp_path / "first")
    data_directory, settings = (
        write_dataset(tmp_path / "data", 10, 10, 64),
        {"minutes": 0.01, "keep_size": 0.5, "device": "cpu"},
    )
    with monkeypatch.context() as patch:
        patch.setattr(trainer.Trainer, "run_training", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            forgedeploy.compress(original_path, data_directory, tmp_path / "run", **settings)
    pruned_architecture = open_model(tmp_path / "run/pruned.safetensors").card.architecture
    with pytest.raises(UsageError, match="a different keep"):
        forgedeploy.compress(original_path, data_directory, tmp_path / "run", resume=True, keep_time=0.9, **settings)
    assert (
        forgedeploy.compress(original_path, data_directory, tmp_path / "run", resume=True, **settings)["architecture"]
        == pruned_architecture
    )
    assert (
        pruned_architecture["narrowed"]
        and forgedeploy.build(tmp_path / "run", "fp32", out=tmp_path / "b", gate_photos=2).passed
    )
    forgedeploy.train(
        "dfst-unet-small",
        data_directory,
        tmp_path / "more",
        init=tmp_path / "run",
        max_steps=1,
        batch_size=2,
        device="cpu",
    )
