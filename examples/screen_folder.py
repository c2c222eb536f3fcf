"""Print the images in a directory, in descending order of forgery score.

python examples/screen_folder.py MODEL DIRECTORY
"""

import sys
from pathlib import Path

import forgedeploy

model, image_directory = sys.argv[1:]
paths = sorted(path for path in Path(image_directory).iterdir() if path.is_file())
rows = []
with forgedeploy.load(model) as localizer:
    for path, result in zip(paths, localizer.locate_many(paths, errors="return"), strict=True):
        if isinstance(result, forgedeploy.ForgedeployError):
            print(result, file=sys.stderr)
        else:
            rows.append((result.score, path.name, result.forged))

for score, name, forged in sorted(rows, reverse=True):
    print(f"{score:.4f}", {True: "flagged    ", False: "not flagged", None: "no verdict "}[forged], name)
