import numpy as np
import pytest
from PIL import Image

from tests.helpers import make_image, save_image


@pytest.fixture
def varied_image_paths(image_directory):
    (exif := Image.Exif())[274] = 6
    save_image(image_directory / "large and rotated.jpg", make_image(1, 701, 1203), exif=exif)
    save_image(image_directory / "large.png", make_image(2, 300, 777))
    save_image(image_directory / "thin.jpg", make_image(3, 40, 900))
    save_image(image_directory / "grayscale.jpg", Image.fromarray(make_image(4, 300, 300)).convert("L"))
    save_image(
        image_directory / "transparent.png", np.dstack([make_image(5, 200, 200), make_image(6, 200, 200)[..., 0]])
    )
    return sorted(image_directory.iterdir())
