"""The Python steps of the ensemble for Triton Inference Server, which imports them in its Python backend."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import triton_python_backend_utils as pb_utils

from forgedeploy.errors import ForgedeployError, ImageError, InvalidOutputError
from forgedeploy.images import render
from forgedeploy.images.lazy_image import open_lazy_image
from forgedeploy.images.memory_budget import reserve_pixel_budget
from forgedeploy.metadata import ModelMetadata
from forgedeploy.runtime.outputs import OUTPUT_NAMES, compute_outputs
from forgedeploy.runtime.result import create_result
from forgedeploy.utils.files import parse_json


class _Step:
    """The base class of a Triton Python model. A failed request does not affect the others in its batch."""

    input_names: ClassVar[tuple[str, ...]]

    def initialize(self, args: dict[str, str]) -> None:
        """Load the model metadata from `card.json` in the model's directory, `args["model_repository"]`."""
        self.card = ModelMetadata.from_json(parse_json(Path(args["model_repository"], "card.json").read_bytes()))

    def execute(self, requests: Sequence[Any]) -> list[Any]:
        """Return one `InferenceResponse` for each of `requests`."""
        return [self._handle_request(request) for request in requests]

    def _handle_request(self, request: Any) -> Any:
        columns = (pb_utils.get_input_tensor_by_name(request, name).as_numpy() for name in self.input_names)
        try:
            rows = [self.process_sample(*row) for row in zip(*columns, strict=True)]
        except ForgedeployError as error:
            # The server maps INVALID_ARG to HTTP 400, and INTERNAL to 500.
            code = pb_utils.TritonError.INVALID_ARG if isinstance(error, ImageError) else pb_utils.TritonError.INTERNAL
            return pb_utils.InferenceResponse(output_tensors=[], error=pb_utils.TritonError(str(error), code))
        tensors = [pb_utils.Tensor(name, np.stack([row[name] for row in rows])) for name in rows[0]]
        return pb_utils.InferenceResponse(output_tensors=tensors)

    def process_sample(self, *inputs: np.ndarray) -> dict[str, np.ndarray]:
        """Return the named outputs for one sample, whose `inputs` are in the order of `input_names`."""
        raise NotImplementedError


class Prepare(_Step):
    """Preprocessing: decodes an image file into the network input and the original (height, width)."""

    input_names = ("photo",)

    def process_sample(self, *inputs: np.ndarray) -> dict[str, np.ndarray]:
        with open_lazy_image(bytes(inputs[0][0]), self.card.preprocessing) as image:
            shape = np.array([image.height, image.width], np.int32)
            return {"images": image.get_network_input(self.card.preprocessing), "shape": shape}


class Finish(_Step):
    """Postprocessing: converts a probability map into the score, the verdict and a full-resolution PNG mask."""

    input_names = "probability", "shape"

    def process_sample(self, *inputs: np.ndarray) -> dict[str, np.ndarray]:
        probability, (height, width) = inputs[0], inputs[1].tolist()
        if not np.isfinite(probability).all():
            raise InvalidOutputError("The engine produced NaN or infinity, so there is no result. Export it in fp32.")
        result = create_result(
            compute_outputs(probability[None], OUTPUT_NAMES, self.card.pooling), height, width, self.card
        )
        with reserve_pixel_budget(height * width):
            return {
                "score": np.array([result.score], np.float32),
                "verdict": np.array([-1 if result.forged is None else result.forged], np.int32),
                "mask": np.array([render.encode_mask_png(result.mask)], object),
            }
