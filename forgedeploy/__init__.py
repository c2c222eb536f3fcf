"""forgedeploy localizes forged regions in images.

Each public name is imported on first access, so running a bundle never imports torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from forgedeploy import models as models
    from forgedeploy.commands.bench import bench as bench
    from forgedeploy.commands.build import build as build
    from forgedeploy.commands.calibrate import calibrate as calibrate
    from forgedeploy.commands.compress import compress as compress
    from forgedeploy.commands.data_check import check_data as check_data
    from forgedeploy.commands.demo import demo as demo
    from forgedeploy.commands.doctor import doctor as doctor
    from forgedeploy.commands.eval import evaluate as evaluate
    from forgedeploy.commands.export import export_onnx as export_onnx
    from forgedeploy.commands.export import export_triton_repository as export_triton_repository
    from forgedeploy.commands.import_weights import import_weights as import_weights
    from forgedeploy.commands.inspect import inspect as inspect
    from forgedeploy.commands.locate import locate as locate
    from forgedeploy.commands.serve import serve as serve
    from forgedeploy.commands.synth import synthesize as synthesize
    from forgedeploy.commands.train import train as train
    from forgedeploy.commands.verify import verify as verify
    from forgedeploy.errors import ForgedeployError as ForgedeployError
    from forgedeploy.loading import load as load
    from forgedeploy.runtime.localizer import Localizer as Localizer
    from forgedeploy.runtime.result import Result as Result

__version__ = "0.2.0"

_MODULE_BY_NAME = {
    "ForgedeployError": "errors",
    "Localizer": "runtime.localizer",
    "Result": "runtime.result",
    "bench": "commands.bench",
    "build": "commands.build",
    "calibrate": "commands.calibrate",
    "check_data": "commands.data_check",
    "compress": "commands.compress",
    "demo": "commands.demo",
    "doctor": "commands.doctor",
    "evaluate": "commands.eval",
    "export_onnx": "commands.export",
    "export_triton_repository": "commands.export",
    "import_weights": "commands.import_weights",
    "inspect": "commands.inspect",
    "load": "loading",
    "locate": "commands.locate",
    "serve": "commands.serve",
    "synthesize": "commands.synth",
    "train": "commands.train",
    "verify": "commands.verify",
}


def __getattr__(name: str) -> Any:
    if name in ("models", "errors"):
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return [*_MODULE_BY_NAME, "errors", "models"]
