"""Test the settings of multi-GPU training that need no GPU."""

from datetime import timedelta

import pytest
import torch
from torch import nn

from forgedeploy.models.checkpoint import Checkpoint
from forgedeploy.training import distributed, train_step
from forgedeploy.training.distributed import DistributedContext
from forgedeploy.training.recipe import Recipe

GPU = torch.device("cuda:0")


def test_process_group_outlasts_validation_and_workers_share_local_cores(monkeypatch):
    group_options = {}
    monkeypatch.setenv("WORLD_SIZE", "16")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    monkeypatch.setattr(distributed, "get_cpu_count", lambda: 32)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(distributed.dist, "init_process_group", lambda _, **options: group_options.update(options))
    for name, value in (("get_rank", 0), ("get_world_size", 16), ("destroy_process_group", None)):
        monkeypatch.setattr(distributed.dist, name, lambda value=value: value)
    with distributed.init_distributed("cuda:0") as context:
        assert context.get_loader_worker_count() == 7
    assert group_options["timeout"] >= timedelta(hours=12)


@pytest.mark.parametrize(("world_size", "expected_type"), [(1, nn.BatchNorm2d), (2, nn.SyncBatchNorm)])
def test_batch_norm_is_synchronized_across_gpus_and_checkpoint_loads(tmp_path, monkeypatch, world_size, expected_type):
    checkpoint = Checkpoint.create_untrained("fltnet-small")
    monkeypatch.setattr(nn.Module, "to", lambda module, _: module)
    monkeypatch.setattr(train_step, "DistributedDataParallel", lambda module: module)
    context = DistributedContext(GPU, world_size=world_size)
    monkeypatch.setattr(torch, "GradScaler", lambda *_, **__: None)
    recipe = Recipe(precision="fp32", average=0.9)
    checkpoint.network = train_step.TrainStep(
        checkpoint.network, checkpoint.card.preprocessing, recipe, context
    ).eval_network
    monkeypatch.undo()
    assert {type(module) for module in checkpoint.network.modules() if hasattr(module, "running_mean")} == {
        expected_type
    }
    checkpoint.save(tmp_path / "checkpoint")
    x = torch.rand(1, 3, *[checkpoint.card.preprocessing.size] * 2)
    assert torch.equal(Checkpoint.load(tmp_path / "checkpoint").network.eval()(x), checkpoint.network.eval()(x))
