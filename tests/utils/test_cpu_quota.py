"""Test that thread counts follow a container's CPU quota."""

import os

import pytest
import torch

from forgedeploy import models
from forgedeploy.utils import concurrency
from forgedeploy.utils.cpu_quota import read_cpu_quota


def make_v1_files(directory, quota_us):
    return {f"{directory}/cpu.cfs_quota_us": f"{quota_us}\n", f"{directory}/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        pytest.param("0::/\n", {"cpu.max": "200000 100000\n"}, 2, id="v2 container"),
        pytest.param("0::/\n", {"cpu.max": "max 100000\n"}, None, id="v2 unlimited"),
        pytest.param("0::/\n", {"cpu.max": "10000 100000\n"}, 1, id="v2 below one CPU"),
        pytest.param(
            "0::/pod/a:b/job\n",
            {
                "pod/cpu.max": "125000 50000\n",
                "pod/a:b/cpu.max": "800000 100000\n",
                "pod/a:b/job/cpu.max": "max 100000",
            },
            3,
            id="v2 ancestor",
        ),
        pytest.param("4:cpu,cpuacct:/docker/1f\n0::/\n", make_v1_files("cpu", 150000), 2, id="v1 container"),
        pytest.param("4:cpu:/a\n", make_v1_files("cpu", -1) | make_v1_files("cpu/a", 400000), 4, id="v1 host"),
        pytest.param("4:cpu:/\n3:cpuset:/a\n", make_v1_files("cpu", -1) | make_v1_files("cpu/a", 1000), None, id="v1"),
        pytest.param(None, {}, None, id="not Linux"),
    ],
)
def test_read_cpu_quota(tmp_path, membership, files, expected):
    files = {f"sys/fs/cgroup/{name}": content for name, content in files.items()}
    for name, content in (files | ({"proc/self/cgroup": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert read_cpu_quota(tmp_path) == expected


@pytest.mark.parametrize(("quota", "expected"), [(None, (None, 64)), (2, (2, 2)), (100, (None, 64))])
def test_cpu_count_is_minimum_of_quota_and_affinity(monkeypatch, quota, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(concurrency, "read_cpu_quota", lambda: quota)
    assert (concurrency.get_thread_limit(), concurrency.get_cpu_count()) == expected


@pytest.mark.parametrize(("thread_limit", "expected"), [(None, []), (2, [2]), (32, [16])])
def test_creating_networks_limits_torch_threads_once(monkeypatch, thread_limit, expected):
    monkeypatch.setattr(concurrency, "get_thread_limit", lambda: thread_limit)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 16)
    monkeypatch.setattr(torch, "set_num_threads", (thread_counts := []).append)
    concurrency.limit_torch_threads.cache_clear()
    models.create("fltnet-small"), models.create("fltnet-small")
    assert thread_counts == expected
