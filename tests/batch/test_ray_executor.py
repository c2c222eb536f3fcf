import importlib.util
import sys

import numpy as np
import pytest
from PIL import Image

import forgedeploy
from forgedeploy import hardware
from forgedeploy.batch.ray_executor import connect_to_cluster
from forgedeploy.errors import UsageError
from tests.helpers import read_result_rows, run_python

KILL_WORKER_SCRIPT = """
import os, signal, sys, forgedeploy
from forgedeploy.batch import ray_executor

marker_path, BaseWorker = sys.argv[4], ray_executor._Worker


class CrashingWorker(BaseWorker):
    call_count = 0

    def __call__(self, batch):
        assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0"
        self.call_count += 1
        assert self.call_count > 1 or os.path.exists(marker_path) or len(batch["task"]) >= 64, (
            "the block is too small to fill a GPU's execution slots"
        )
        if self.call_count == 2 and not os.path.exists(marker_path):
            open(marker_path, "w").close()
            os.kill(os.getpid(), signal.SIGKILL)
        return BaseWorker.__call__(self, batch)


ray_executor._Worker = CrashingWorker
forgedeploy.locate(*sys.argv[1:4], ray="local")
"""


@pytest.mark.parametrize("address", ["ray://127.0.0.1:1", "auto"])
def test_ray_client_address_is_rejected_before_connecting(address, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "ray://127.0.0.1:1")
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(UsageError, match="Ray Client"), connect_to_cluster(address, "starter", None):
        pass


@pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs the ray extra")
def test_ray_rows_match_single_process_after_worker_is_killed(bundle, dataset, tmp_path):
    run_python(KILL_WORKER_SCRIPT, bundle, dataset, tmp_path / "ray", tmp_path / "killed", timeout=400)
    assert (tmp_path / "killed").exists()
    forgedeploy.locate(bundle, dataset, tmp_path / "single")
    ray_rows, single_process_rows = (
        sorted(read_result_rows(tmp_path / name), key=lambda row: row["path"]) for name in ("ray", "single")
    )
    if hardware.list_gpus():  # On a GPU, each batch size uses different kernels.
        assert [row["score"] for row in ray_rows] == pytest.approx(
            [row["score"] for row in single_process_rows], abs=0.01
        )
    else:
        assert ray_rows == single_process_rows
    for row in single_process_rows:
        masks = [np.asarray(Image.open(tmp_path / name / row["mask"])) for name in ("ray", "single")]
        assert np.mean(masks[0] != masks[1]) <= (0.002 if hardware.list_gpus() else 0)
