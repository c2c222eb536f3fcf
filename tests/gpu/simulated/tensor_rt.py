"""Test doubles of TensorRT and TensorRT-RTX. Enums and the logger and plugin base classes come from TensorRT-RTX."""

import importlib.machinery
import sys
import types

import tensorrt_rtx as real

from tests.gpu.simulated import trt_builder, trt_runtime

VERSIONS = {"tensorrt": "10.16.1", "tensorrt_rtx": "1.7.1"}


class TensorRtModule(types.ModuleType):
    """A test double of the module `name`. Attributes that it does not define come from the real `tensorrt_rtx`."""

    def __init__(self, machine, name):
        super().__init__(name)
        self.__spec__, self.__version__ = importlib.machinery.ModuleSpec(name, None), f"{VERSIONS[name]}.simulated"
        self.machine, self.is_classic, self.creators, self.DimsExprs = machine, name == "tensorrt", {}, tuple
        self.Builder = lambda logger: trt_builder.Builder(self, logger)
        self.OnnxParser = lambda network, logger: trt_builder.OnnxParser(self, network, logger)
        self.Runtime = lambda logger: trt_runtime.Runtime(self, logger)
        self.get_plugin_registry = lambda: trt_builder.IPluginRegistry(self)

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(real, name)

    def report_error(self, logger, message, result=None):
        """Log `message` as an error and return `result`, which is how TensorRT reports a failure."""
        logger.log(real.ILogger.ERROR, message)
        return result


def install(machine, patch, libraries):
    """Make the modules in `libraries` import as doubles, and make the other TensorRT modules fail to import."""
    for name in VERSIONS:
        patch.setitem(sys.modules, name, TensorRtModule(machine, name) if name in libraries else None)
