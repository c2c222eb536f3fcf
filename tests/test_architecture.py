"""Tests for the rules in docs/development.md that import-linter cannot enforce."""

import ast
import graphlib
import sys
import types
from collections import Counter
from dataclasses import dataclass
from typing import ClassVar

import grimp
import numpy as np
import pytest
import torch

import forgedeploy
from forgedeploy import models
from forgedeploy.graph.lower import LOWERINGS
from forgedeploy.runtime.backends import BACKENDS, BackendRegistration
from forgedeploy.runtime.backends.base import BackendCandidate
from forgedeploy.runtime.backends.onnx_runtime import OnnxRuntimeBackend
from tests.helpers import ROOT, make_image, write_dataset

SOURCE_PATHS = sorted((ROOT / "forgedeploy").rglob("*.py"))


def test_root_has_at_most_four_modules_and_every_directory_is_a_package():
    assert len([path for path in SOURCE_PATHS if path.parent.name == "forgedeploy" and path.stem[0] != "_"]) <= 4
    assert all(path.with_name("__init__.py").exists() for path in SOURCE_PATHS)


def test_modules_have_no_import_cycle():
    """Imports inside functions and under TYPE_CHECKING count too, although the layers contract ignores the latter."""
    import_graph = grimp.build_graph("forgedeploy", exclude_type_checking_imports=False, cache_dir=None)
    imports = {module: import_graph.find_modules_directly_imported_by(module) for module in import_graph.modules}
    assert "forgedeploy.models.pretrained" in imports["forgedeploy.models.dfst_unet"]  # A function-level import.
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(SOURCE_PATHS)  # Or raises CycleError.


def test_class_names_are_unique_and_package_contains_no_mocks():
    nodes = [node for path in SOURCE_PATHS for node in ast.walk(ast.parse(path.read_text()))]
    class_name_counts = Counter(node.name.lstrip("_") for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in class_name_counts.items() if count > 1] == []
    assert not any("unittest" in path.read_text() for path in SOURCE_PATHS)


@dataclass(frozen=True)
class PlainConfig:
    size: int = 32


class PlainNetwork(models.Network):
    presets: ClassVar = {"plain": PlainConfig()}

    def __init__(self, config):
        super().__init__(config)
        self.stem, self.head = torch.nn.Conv2d(3, 8, 3, padding=1), torch.nn.Conv2d(8, 1, 1)

    def forward(self, x):
        return self.head(self.stem(x).relu())


def lower_plain_network(lowering, x, network):
    return lowering.lower_conv(lowering.lower_conv(x, network.stem).append_op("relu", "relu"), network.head)


@pytest.mark.slow
def test_new_model_and_backend_need_only_a_module_and_a_registration(tmp_path, monkeypatch):
    class CustomBackend(OnnxRuntimeBackend):
        name = "custom"

    module = types.ModuleType("forgedeploy.runtime.backends.custom")
    module.list_candidates = lambda load_options: [
        BackendCandidate(
            "model.cpu.onnx", "custom", lambda: CustomBackend(load_options.bundle.readers["model.cpu.onnx"], "fp32")
        )
    ]
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setitem(BACKENDS, "custom", BackendRegistration("custom", {}))
    monkeypatch.setattr(models, "NETWORKS", [*models.NETWORKS, PlainNetwork])
    monkeypatch.setitem(LOWERINGS, PlainNetwork, lower_plain_network)

    checkpoint_path = forgedeploy.train(
        "plain", write_dataset(tmp_path / "data", 4, 4, 48), tmp_path / "run", max_steps=2
    )
    report = forgedeploy.build(checkpoint_path, "fp32", out=tmp_path / "bundle", gate_photos=2)
    assert ("custom", "verified") in [(check.backend, check.status) for check in report.checks]
    custom, reference = forgedeploy.load(tmp_path / "bundle", "custom"), forgedeploy.load(checkpoint_path, "pytorch")
    np.testing.assert_allclose(custom.locate(make_image()).raw, reference.locate(make_image()).raw, atol=1e-5)
