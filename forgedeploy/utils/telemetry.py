"""This module imports runtimes with their usage telemetry disabled, for this process only."""

import importlib
import os
import sys
from types import ModuleType


def import_onnxruntime() -> ModuleType:
    """Import and return `onnxruntime` with its telemetry disabled."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    module = importlib.import_module("onnxruntime")
    module.disable_telemetry_events()
    return module


def import_openvino() -> ModuleType:
    """Import and return `openvino` while blocking its model converter, an optional import that starts telemetry."""
    converter_module = "openvino.tools.ovc"
    should_block = converter_module not in sys.modules
    if should_block:
        sys.modules[converter_module] = None  # type: ignore[assignment]
    try:
        return importlib.import_module("openvino")
    finally:
        if should_block:
            del sys.modules[converter_module]
