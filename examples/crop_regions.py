"""Save each marked region of an image as a separate PNG file.

python examples/crop_regions.py MODEL IMAGE NEW_DIRECTORY
"""

import sys
from pathlib import Path

import pillow_heif
from PIL import Image, ImageOps

import forgedeploy

pillow_heif.register_heif_opener()
model, image_path, output_directory = sys.argv[1:]
image = ImageOps.exif_transpose(Image.open(image_path))  # Region coordinates refer to the EXIF-oriented image.
with forgedeploy.load(model) as localizer:
    regions = localizer.locate(image).regions

Path(output_directory).mkdir()
for index, (x, y, width, height, pixel_count) in enumerate(regions, 1):
    image.crop((x, y, x + width, y + height)).save(Path(output_directory, f"{index}.png"))
    print(f"{index}.png: {width}×{height} at ({x}, {y}), {pixel_count} pixels marked")
