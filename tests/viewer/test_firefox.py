"""Run the viewer's main scenarios in Firefox.

These tests use Selenium, because Playwright's WebDriver BiDi client needs commands that Firefox does not implement.
"""

import base64
import io
import os
import re
import shutil
import zlib

import numpy as np
import pytest
from PIL import Image
from selenium import webdriver
from selenium.common.exceptions import StaleElementReferenceException
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.wait import WebDriverWait

import forgedeploy
from forgedeploy.batch import report
from tests.helpers import make_image, save_image

pytestmark = pytest.mark.slow

PREFERENCES = {
    # Disable DNS and background requests. The tests connect only to 127.0.0.1.
    "network.dns.disabled": True,
    "network.trr.mode": 5,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "dom.push.connection.enabled": False,
    "services.settings.server": "data:,#remote-settings-dummy/v1",
    # Automation disables this by default, but a user's Firefox gives each local file its own origin.
    "security.fileuri.strict_origin_policy": True,
    "browser.download.folderList": 2,
    "browser.download.alwaysOpenPanel": False,
}


def count_pdf_pages(pdf):
    """Return the number of page objects in `pdf`, which Firefox stores in compressed object streams."""
    streams = re.findall(rb"(?s)/ObjStm.*?stream\n(.*?)\nendstream", pdf)
    return len(re.findall(rb"/Type /Page\b", b"".join(map(zlib.decompress, streams))))


class FirefoxPage:
    """A wrapper of `driver` whose actions wait for their element."""

    def __init__(self, driver, download_directory):
        self.driver, self._download_directory = driver, download_directory

    def wait_until(self, predicate):
        wait = WebDriverWait(self.driver, 30, 0.1, [StaleElementReferenceException])
        return wait.until(lambda _: predicate())

    def find_element(self, selector):
        return self.wait_until(lambda: self.driver.find_element(By.CSS_SELECTOR, selector))

    def wait_for_text(self, selector, text):
        self.wait_until(lambda: text in self.find_element(selector).text)

    def press_keys(self, *keys):
        webdriver.ActionChains(self.driver).send_keys(*keys).perform()

    def open_detail_view(self, name):
        """Open the record whose row contains `name`, and return the width of its original image."""
        self.wait_until(lambda: self.driver.find_element(By.PARTIAL_LINK_TEXT, name)).click()
        return self.wait_until(lambda: self.find_element("#viewport img").get_property("naturalWidth"))

    def download_file(self, button_selector, expected_filename):
        """Click `button_selector`, and return the content of the download named `expected_filename`."""
        self.find_element(button_selector).click()
        path = self._download_directory / expected_filename
        self.wait_until(lambda: path.exists() and path.stat().st_size and not list(path.parent.glob("*.part")))
        return path.read_bytes()


@pytest.fixture(scope="module")
def firefox(tmp_path_factory):
    """Yield the page of a headless Firefox that all tests of this module share."""
    if not ((browser_path := shutil.which("firefox")) and (driver_path := shutil.which("geckodriver"))):
        pytest.skip("needs firefox and geckodriver on PATH; .ci/firefox installs them")
    options, download_directory = webdriver.FirefoxOptions(), tmp_path_factory.mktemp("downloads")
    options.binary_location = browser_path
    options.add_argument("-headless")
    options.preferences.update(PREFERENCES | {"browser.download.dir": str(download_directory)})
    # A release build ignores `services.settings.server` without this variable.
    service = webdriver.FirefoxService(driver_path, env=os.environ | {"MOZ_REMOTE_SETTINGS_DEVTOOLS": "1"})
    with webdriver.Firefox(options, service) as driver:
        yield FirefoxPage(driver, download_directory)


def test_list_is_searched_exported_and_navigated(firefox, report_path):
    firefox.driver.get(report_path.as_uri())
    firefox.find_element("#search").send_keys("many")
    firefox.wait_for_text("#list-status", "Showing 120 of 124")
    assert len(firefox.download_file("#csv", "photos.csv").splitlines()) == 121
    firefox.find_element("#records li:last-child a").click()
    firefox.wait_for_text("#position", "50 of 120")
    firefox.press_keys("n")
    name = firefox.find_element("#name").text
    firefox.press_keys(Keys.ESCAPE)
    firefox.wait_for_text("#page-number", "Page 2 of 3")
    assert firefox.driver.switch_to.active_element.text.startswith(name)
    firefox.driver.refresh()
    firefox.wait_for_text("#records strong", name)


def test_detail_view_zooms_pans_downloads_and_prints(firefox, report_path):
    firefox.driver.get(f"{report_path.as_uri()}#search=smith")
    assert firefox.open_detail_view("smith") == 2048
    firefox.press_keys("1", "+")
    firefox.wait_for_text("#zoom", "150%")
    left_edge = firefox.find_element(".layer-stack").rect["x"]
    firefox.press_keys(Keys.LEFT)
    assert firefox.find_element(".layer-stack").rect["x"] == pytest.approx(left_edge + 80, abs=1)
    mask_content = firefox.download_file("#download-mask", "IMG_0001.jpg.mask.png")
    assert mask_content == (report_path.parent / "smith/IMG_0001.jpg.mask.png").read_bytes()
    firefox.find_element("#threshold").send_keys(Keys.RIGHT)
    custom_content = firefox.download_file("#download-mask", "IMG_0001.jpg.threshold-0.51.mask.png")
    mask, custom_mask = (np.asarray(Image.open(io.BytesIO(content))) > 0 for content in (mask_content, custom_content))
    assert (mask & custom_mask).sum() / (mask | custom_mask).sum() > 0.9
    assert count_pdf_pages(base64.b64decode(firefox.driver.print_page())) == 1


def test_kept_report_uses_only_its_own_linked_files(firefox, localizer, tmp_path, monkeypatch):
    monkeypatch.setattr(report, "MAX_EMBEDDED_IMAGES", 0)
    input_path = save_image(tmp_path / "a.png", make_image(1, 300, 400))
    forgedeploy.locate(localizer, input_path, output_directory := tmp_path / "out")
    firefox.driver.get(shutil.copy(output_directory / "report.html", output_directory / "kept.html").as_uri())
    assert firefox.open_detail_view("a.png") == 400
    expected_content = (output_directory / "a.png.mask.png").read_bytes()
    assert firefox.download_file("#download-mask", "a.png.mask.png") == expected_content
    forgedeploy.locate(localizer, save_image(input_path, make_image(2, 300, 500)), output_directory)
    firefox.driver.refresh()
    firefox.wait_for_text("#notice", "has been replaced")
    assert firefox.driver.find_elements(By.CSS_SELECTOR, "#viewport img") == []


def test_server_page_uploads_and_opens_a_rotated_image(firefox, url, tmp_path):
    (exif := Image.Exif())[0x0112] = 6
    input_path = save_image(tmp_path / "rotated.webp", make_image(1, 200, 300), exif=exif)
    firefox.driver.get(url)
    for _ in range(2):
        firefox.driver.refresh()
        firefox.find_element("#files").send_keys(str(input_path))
        assert firefox.open_detail_view("rotated.webp") == 200
    mask_content = firefox.download_file("#download-mask", "rotated.webp.mask.png")
    assert Image.open(io.BytesIO(mask_content)).size == (200, 300)
