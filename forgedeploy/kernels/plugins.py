"""`IPluginV3` plugins that implement the exported HighPass and WindowAttention nodes."""

from types import ModuleType
from typing import Any

import numpy as np

from forgedeploy.errors import BackendError
from forgedeploy.kernels import plugin_dispatch

NAMESPACE = "forgedeploy"
"""This is also the nodes' ONNX domain and `plugin_namespace` attribute. The parser's version decides which it reads."""

_registered_creators: dict[ModuleType, list[Any]] = {}  # TensorRT's registry does not keep its creators alive.


def make_plugin_creators(trt: Any) -> list[Any]:
    """Return a plugin creator for each operator in `plugin_dispatch.OPERATORS`.

    The classes are defined here because their base classes come from `trt`, the module selected at run time.
    """
    field_types = {np.float32: trt.PluginFieldType.FLOAT32, np.int32: trt.PluginFieldType.INT32}

    class Plugin(trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime):
        """The plugin for the operator `name`, with the attribute values `values`."""

        def __init__(self, name: str, values: dict[str, np.ndarray]) -> None:
            for base in Plugin.__bases__:
                base.__init__(self)  # type: ignore[misc]
            self.plugin_name, self.plugin_version, self.plugin_namespace, self.num_outputs = name, "1", NAMESPACE, 1
            self.name, self.values, self.operator = name, values, plugin_dispatch.OPERATORS[name]

        def get_capability_interface(self, _capability_type: Any) -> Any:
            return self

        def clone(self) -> Any:
            return Plugin(self.name, self.values)

        def attach_to_context(self, _context: Any) -> Any:
            return self.clone()

        def get_fields_to_serialize(self) -> Any:
            return make_field_collection(self.values)

        def get_output_data_types(self, input_types: list[Any]) -> list[Any]:
            return [input_types[0]]

        def get_output_shapes(self, inputs: list[Any], _shape_inputs: list[Any], builder: Any) -> list[Any]:
            *leading_dims, last_dim = (inputs[0][axis] for axis in range(len(inputs[0])))
            last_dim = builder.operation(
                trt.DimensionOperation.FLOOR_DIV, last_dim, builder.constant(self.operator.channel_divisor)
            )
            return [trt.DimsExprs([*leading_dims, last_dim])]

        def supports_format_combination(self, position: int, in_out: list[Any], _num_inputs: int) -> bool:
            first_input, requested = in_out[0].desc, in_out[position].desc
            expected_type = trt.int32 if (*self.operator.inputs, "float")[position] == "int" else first_input.type
            return bool(
                requested.format == trt.TensorFormat.LINEAR
                and requested.type == expected_type
                and first_input.type in (trt.float16, trt.float32)
            )

        def configure_plugin(self, _inputs: list[Any], _outputs: list[Any]) -> None:
            """Do nothing: the kernels read their shapes at launch, and cuFFT plans are cached by shape."""

        on_shape_change = configure_plugin

        def set_tactic(self, _tactic: int) -> None:
            """Do nothing: each plugin has a single tactic."""

        def enqueue(
            self,
            input_desc: list[Any],
            output_desc: list[Any],
            inputs: list[int],
            outputs: list[int],
            _workspace: int,
            stream: int,
        ) -> None:
            buffers = [
                plugin_dispatch.Buffer(address, tuple(desc.dims), np.dtype(trt.nptype(desc.type)))
                for desc, address in zip((*input_desc, *output_desc), (*inputs, *outputs), strict=True)
            ]
            plugin_dispatch.enqueue(
                self.name, {key: value.item() for key, value in self.values.items()}, buffers, stream
            )

    def make_field_collection(values: dict[str, np.ndarray]) -> Any:
        return trt.PluginFieldCollection(
            [trt.PluginField(key, value, field_types[value.dtype.type]) for key, value in values.items()]
        )

    class Creator(trt.IPluginCreatorV3One):
        """The plugin factory for the operator `name`."""

        def __init__(self, name: str) -> None:
            trt.IPluginCreatorV3One.__init__(self)
            self.name, self.plugin_version, self.plugin_namespace = name, "1", NAMESPACE
            self.default_values: dict[str, np.ndarray] = {
                key: np.zeros(1, dtype) for key, dtype in plugin_dispatch.OPERATORS[name].fields.items()
            }
            self.field_names = make_field_collection(self.default_values)

        def create_plugin(self, _layer_name: str, fields: Any, _phase: Any) -> Any:
            field_data = {field.name: field.data for field in fields}
            return Plugin(
                self.name,
                {
                    key: np.array(field_data[key], default.dtype).reshape(1)
                    for key, default in self.default_values.items()
                },
            )

    return [Creator(name) for name in plugin_dispatch.OPERATORS]


def register_plugins(trt: ModuleType) -> None:
    """Register the plugin creators with the module `trt` once. Raise BackendError for TensorRT-RTX or on failure."""
    if trt.__name__ != "tensorrt":
        raise BackendError(
            "TensorRT-RTX has no plugins. Use --plugins off, "
            "or install classic TensorRT (the `tensorrt` extra) on a machine with a GPU."
        )
    if trt not in _registered_creators:
        creators = make_plugin_creators(trt)
        if not all(trt.get_plugin_registry().register_creator(creator, NAMESPACE) for creator in creators):
            raise BackendError(
                f"TensorRT failed to register the plugins in namespace {NAMESPACE!r}. Use --plugins off."
            )
        _registered_creators[trt] = creators
