"""Score images with a bundle's ONNX file, without forgedeploy.

pip install onnxruntime pillow opencv-python-headless
python onnx_client.py BUNDLE IMAGE...
"""

import io
import json
import math
import os
import sys
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import cv2
import numpy as np
import onnxruntime
from PIL import Image, ImageCms, ImageOps


def read_image(path, size, scaling):
    """Return the image at `path` as 8-bit sRGB, EXIF-oriented and composited over white.

    A JPEG may be decoded at a reduced scale, which depends on the model's input `size` and its `scaling` method.
    """
    with Image.open(path) as image:
        min_size = max(2 * size, min(image.size) // math.gcd(*image.size, 8)) if scaling == "aligned" else size
        if scaling in ("aligned", "halving") and image.mode != "CMYK":
            image.draft(None, (min_size, min_size))  # A JPEG is then decoded at 1/2, 1/4 or 1/8 scale.
        profile, image = image.info.get("icc_profile"), ImageOps.exif_transpose(image)
    alpha = image.convert("RGBA").getchannel("A")
    image = image if image.mode in ("L", "CMYK") else image.convert("RGB")
    if profile:
        image = ImageCms.profileToProfile(image, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB")
    return np.asarray(Image.composite(image.convert("RGB"), Image.new("RGB", image.size, "white"), alpha))


def resize_to_input(image, size, scaling):
    """Return `image` resized to `size` x `size` by the `scaling` method that the manifest names."""
    if scaling != "area":
        while max(image.shape[:2]) >= 2 * size:
            image = cv2.resize(image, [length // 2 if length >= 2 * size else length for length in image.shape[1::-1]])
        return cv2.resize(image, (size, size))
    while min(image.shape[:2]) >= 4 * size:
        image = cv2.resize(image, [length // 2 for length in image.shape[1::-1]])
    image = cv2.resize(image, [min(length, size) for length in image.shape[1::-1]], interpolation=cv2.INTER_AREA)
    return cv2.resize(image, (size, size))


def compute_score(path):
    """Return the model's forgery score for the image at `path`."""
    size, scaling = preprocessing["size"], preprocessing["scaling"]
    input_image = resize_to_input(read_image(path, size, scaling), size, scaling)
    return float(session.run(["score"], {"images": input_image[None]})[0][0])


bundle = Path(sys.argv[1])
manifest = json.loads((bundle / "manifest.json").read_text())
preprocessing, threshold = manifest["card"]["preprocessing"], manifest["card"]["verdict"]["threshold"]
session = onnxruntime.InferenceSession(bundle / "model.cpu.onnx", providers=["CPUExecutionProvider"])
sample = manifest["client"]["sample"]
if preprocessing["tiled"] or not abs(compute_score(bundle / sample["file"]) - sample["score"]) <= sample["tolerance"]:
    sys.exit("This client does not reproduce the score of the bundle's sample image.")
for image_path in sys.argv[2:]:
    score = compute_score(image_path)
    print(json.dumps({"path": image_path, "score": score, "forged": None if threshold is None else score > threshold}))
