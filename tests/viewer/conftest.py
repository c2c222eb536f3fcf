import shutil

import numpy as np
import pytest

import forgedeploy
from tests.helpers import make_image, save_image
from tests.serving.conftest import start_server, url  # noqa: F401


@pytest.fixture(scope="package")
def chromium():
    """Yield the Chromium instance that all tests share, with DNS disabled.

    The scope is not the session, because Playwright occupies the thread's event loop, which other tests need.
    """
    if not (executable_path := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        arguments = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        yield playwright.chromium.launch(executable_path=executable_path, args=arguments)


@pytest.fixture
def page(chromium):
    """Yield a page in a new browser context. A script error or a request to a non-loopback host fails the test."""
    errors, local_prefixes = [], ("http://127.0.0.1", "file:", "data:", "blob:")
    with chromium.new_context() as context:
        browser_page = context.new_page()
        browser_page.on("pageerror", lambda error: errors.append(error))
        browser_page.on("request", lambda request: request.url.startswith(local_prefixes) or errors.append(request.url))
        yield browser_page
    assert errors == []


def make_image_with_noisy_region(seed, height, width, box):
    """Return an image that the test model classifies as forged: its noise in `box` survives resizing to 128 pixels."""
    pixels, (left, top, box_width, box_height) = (
        np.kron(make_image(seed, height // 8, width // 8), np.ones((8, 8, 1), np.uint8)),
        box,
    )
    cell_size = max(1, height // 128), max(1, width // 128)
    noise = np.kron(
        np.random.default_rng(seed).normal(0, 60, (box_height // cell_size[0], box_width // cell_size[1], 1)),
        np.ones((*cell_size, 1)),
    )
    region = pixels[top : top + len(noise), left : left + noise.shape[1]]
    region[:] = (region + noise).clip(0, 255)
    return pixels


@pytest.fixture(scope="session")
def image_directory(tmp_path_factory):
    """A directory with 120 small images, two images with the same name (one large and forged), and two non-images."""
    directory = tmp_path_factory.mktemp("case")
    for index in range(120):
        save_image(directory / "many" / f"p{index:03d}.jpg", make_image(30_000 + index, 128, 128), quality=92)
    save_image(directory / "smith/IMG_0001.jpg", make_image_with_noisy_region(1, 1536, 2048, (1200, 900, 500, 400)))
    save_image(directory / "jones/IMG_0001.jpg", make_image(31_000, 128, 128), quality=92)
    (directory / "<img src=x onerror=f()>.jpg").write_text("junk")
    (directory / "claim.pdf").write_text("%PDF-1.7")
    return directory


@pytest.fixture(scope="session")
def report_path(localizer, image_directory, tmp_path_factory):
    forgedeploy.locate(localizer, image_directory, output_directory := tmp_path_factory.mktemp("report"))
    return output_directory / "report.html"


@pytest.fixture
def find_accessibility_violations(page):
    """A function that returns the page's serious and critical axe-core violations, in both color schemes."""
    from axe_playwright_python.sync_playwright import Axe

    def find_violations():
        serious_violations = []
        for scheme in ("dark", "light"):
            page.emulate_media(color_scheme=scheme)
            violations = Axe().run(page).response["violations"]
            serious_violations += [
                (scheme, violation["id"], violation["nodes"][0]["html"])
                for violation in violations
                if violation["impact"] in ("serious", "critical")
            ]
        return serious_violations

    return find_violations
