"""Model-labelled object polygons: DETR detects boxes, and Segment Anything 2 predicts a mask for each box."""

import itertools
import json
import os
from collections.abc import Callable, Sequence
from functools import cache as memoize
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from forgedeploy import hardware
from forgedeploy.data.polygons import trace_largest_contour
from forgedeploy.errors import DataError, UsageError
from forgedeploy.images.decode import read_image
from forgedeploy.utils import cache
from forgedeploy.utils.files import hash_file
from forgedeploy.utils.progress import track_progress

_DETECTOR_NAME = "facebook/detr-resnet-50"
_INPUT_SIZE = 512
_TOP_K_BOXES = 8
"""No confidence threshold applies, because the detector has few classes and scores all other objects low."""
_IMAGES_PER_CACHE_ENTRY = 64
_MIN_PREDICTED_IOU, _MIN_STABILITY, _NMS_IOU_THRESHOLD = 0.75, 0.8, 0.7


def segment_objects(image_paths: Sequence[Path], model: str) -> list[list[np.ndarray]]:
    """Return the object polygons of each image in `image_paths`, and cache them on disk.

    `model` is a Segment Anything 2 model name on huggingface.co, or a directory.
    """
    get_segmenter = memoize(lambda: _load_segmenter(model))
    results = []
    for start in track_progress(range(0, len(image_paths), _IMAGES_PER_CACHE_ENTRY), "Segmenting objects"):
        chunk = image_paths[start : start + _IMAGES_PER_CACHE_ENTRY]
        key = "outlines", _DETECTOR_NAME, model, *map(hash_file, chunk)
        if not (entry := cache.read_entry(*key)):
            chunk_polygons = [_select_polygons(*get_segmenter()(read_image(path, _INPUT_SIZE))) for path in chunk]
            entry = memoryview(json.dumps(chunk_polygons, default=np.ndarray.tolist).encode())
            cache.write_entry(*key, content=entry)
        results += [[np.array(polygon, np.float32) for polygon in polygons] for polygons in json.loads(bytes(entry))]
    return results


def _load_detector() -> Any:
    """Load DETR with its ResNet keys mapped from timm's names, so that it runs without timm and torchvision."""
    from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

    block_keys = {"downsample.0": "shortcut.convolution", "downsample.1": "shortcut.normalization"}
    backbone_keys = {}
    for timm_name, transformers_name in (("conv", "convolution"), ("bn", "normalization")):
        backbone_keys[f"{timm_name}1"] = f"embedder.embedder.{transformers_name}"
        block_keys |= {f"{timm_name}{index + 1}": f"layer.{index}.{transformers_name}" for index in range(3)}
    for stage, (old, new) in itertools.product(range(4), block_keys.items()):
        backbone_keys[rf"layer{stage + 1}\.(\d)\.{old}"] = rf"encoder.stages.{stage}.layers.\1.{new}"
    backbone = ResNetConfig.from_dict({"out_features": ["stage4"]})
    config = DetrConfig.from_dict({"backbone_config": backbone.to_dict(), "num_labels": 91})
    mapping = {f"backbone.conv_encoder.model.{old}": f"backbone.model.{new}" for old, new in backbone_keys.items()}
    return DetrForObjectDetection.from_pretrained(_DETECTOR_NAME, config=config, key_mapping=mapping).eval()


def _load_segmenter(model: str) -> Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]:
    """Load `model` and return a function that maps an image to candidate mask logits and their predicted IoUs."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    import torch

    try:
        from transformers import Sam2Config, Sam2Model, logging
    except ImportError:
        raise UsageError(
            "Object segmentation requires the transformers package. Install forgedeploy with its `objects` extra."
        ) from None
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        config: Any = Sam2Config.from_pretrained(model)
        config.vision_config.backbone_feature_sizes = [[_INPUT_SIZE // stride] * 2 for stride in (4, 8, 16)]
        config.prompt_encoder_config.image_size = _INPUT_SIZE
        sam, detector = Sam2Model.from_pretrained(model, config=config, use_kernels=False).eval(), _load_detector()
    except (OSError, ValueError, AttributeError) as error:
        raise DataError(
            f"{model} or {_DETECTOR_NAME} could not be loaded ({error}). "
            "Set `objects` to a Segment Anything 2 model, and check that huggingface.co is reachable."
        ) from None
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])

    @torch.inference_mode()
    @torch.autocast("cpu", torch.bfloat16, enabled=hardware.has_cpu_bf16())
    def predict_masks(image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        x = (
            torch.tensor(cv2.resize(image, (_INPUT_SIZE, _INPUT_SIZE), interpolation=cv2.INTER_CUBIC)) / 255 - mean
        ) / std
        detections = detector(x := x.permute(2, 0, 1)[None])
        no_object_scores = detections.logits[0].float().softmax(-1)[:, -1]
        center, extent = (
            detections.pred_boxes[0, no_object_scores.argsort()[:_TOP_K_BOXES]].float() * _INPUT_SIZE
        ).chunk(2, 1)
        boxes = torch.cat([center - extent / 2, center + extent / 2], 1)
        output = sam(x, input_boxes=boxes[None], multimask_output=False)
        return output.pred_masks[0, :, 0].float().numpy(), output.iou_scores.flatten().float().numpy()

    return predict_masks


def _select_polygons(logits: np.ndarray, iou_scores: np.ndarray) -> list[np.ndarray]:
    """Return the polygons of the confident, stable masks in `logits`, after non-maximum suppression."""
    is_stable = (logits > 1).sum((1, 2)) > _MIN_STABILITY * (logits > -1).sum((1, 2))
    masks: list[np.ndarray] = []
    for index in np.argsort(-iou_scores):
        mask = cv2.resize(logits[index], (_INPUT_SIZE, _INPUT_SIZE), interpolation=cv2.INTER_CUBIC) > 0
        is_distinct = all((mask & selected).sum() < _NMS_IOU_THRESHOLD * (mask | selected).sum() for selected in masks)
        if iou_scores[index] > _MIN_PREDICTED_IOU and is_stable[index] and is_distinct:
            masks.append(mask)
    return [polygon for mask in masks for polygon in trace_largest_contour(mask)]
