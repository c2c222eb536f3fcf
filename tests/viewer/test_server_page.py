import io

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from forgedeploy.images import render
from tests.helpers import make_image, save_image

LOCATE_MANY_PATTERN = "**/v1/locate-many*"


@pytest.fixture
def image_path(image_directory):
    return image_directory / "jones/IMG_0001.jpg"


def test_dropped_directory_uploads_its_images(page, url, image_directory, localizer, find_accessibility_violations):
    page.goto(url)
    cdp_session = page.context.new_cdp_session(page)
    for event_type in ("dragEnter", "dragOver", "drop"):
        drag_data = {"items": [], "files": [str(image_directory)], "dragOperationsMask": 1}
        cdp_session.send("Input.dispatchDragEvent", {"type": event_type, "x": 200, "y": 200, "data": drag_data})
    expect(page.locator("#counts")).to_contain_text("123 photos")
    expect(page.locator("#counts")).to_contain_text("1 unreadable, 0 still waiting, 1 other file")
    assert find_accessibility_violations() == []
    page.fill("#search", "smith")
    assert page.inner_text("#records .muted") == f"{image_directory.name}/smith"
    page.click("#records a")
    assert page.locator("#viewport img").evaluate("image => image.naturalWidth") == 2048
    with page.expect_download() as download:
        page.click("#download-mask")
    assert download.value.path().read_bytes() == render.encode_mask_png(
        localizer.locate(image_directory / "smith/IMG_0001.jpg").mask
    )


def test_excessive_flag_rate_shows_warning(page, url, image_directory):
    page.goto(url)
    expect(page.locator("#warning")).to_be_hidden()
    page.set_input_files("#files", [image_directory / "smith/IMG_0001.jpg"] * 4)
    expect(page.locator("#warning")).to_be_visible()


def test_multi_page_tiff_uses_server_preview(page, url, tmp_path):
    save_image(
        tmp_path / "two.tif",
        make_image(1, 200, 300),
        save_all=True,
        append_images=[Image.fromarray(make_image(2, 210, 400))],
    )
    page.goto(url)
    page.set_input_files("#files", tmp_path / "two.tif")
    page.click("text=two.tif, page 2")
    assert page.locator("#viewport img").first.evaluate("image => image.naturalWidth") == 400
    with page.expect_download() as download:
        page.click("#download-mask")
    assert Image.open(io.BytesIO(download.value.path().read_bytes())).size == (400, 210)


def test_original_has_the_orientation_of_the_heatmap(page, url, tmp_path):
    pixels = np.zeros((128, 128, 3), np.uint8)
    pixels[:64, :64] = 255
    (exif := Image.Exif())[0x0112] = 3
    xmp = b'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:Description tiff:Orientation="2"/></x:xmpmeta>'
    page.goto(url)
    for name, options, expected_quadrants in (
        ("rotated.webp", {"exif": exif}, [[0, 0], [0, 1]]),
        ("mirrored.jpg", {"xmp": xmp}, [[0, 1], [0, 0]]),
    ):
        page.set_input_files("#files", save_image(tmp_path / name, pixels, **options))
        page.click(f"#records a:has-text('{name}')")
        page.wait_for_selector("#viewport img")
        page.click("#display-modes >> text='Original'")
        quadrants = Image.open(io.BytesIO(page.locator(".layer-stack").screenshot())).convert("L").reduce(8)
        assert (np.asarray(quadrants.resize((2, 2), Image.Resampling.BOX)) > 127).tolist() == expected_quadrants
        page.click("#back")


def test_reload_asks_first_and_leaves_no_dead_link(page, url, image_path):
    dialog_types = []
    page.on("dialog", lambda dialog: (dialog_types.append(dialog.type), dialog.accept()))
    page.goto(url)
    for expected_dialog_types in ([], ["beforeunload"]):
        page.click("h1")  # A browser asks only after a user gesture.
        page.reload()
        assert dialog_types == expected_dialog_types
        page.set_input_files("#files", image_path)
        page.click("#records a")
        expect(page.locator("#viewport img")).to_be_visible()


@pytest.mark.parametrize("button_selector", ["#retry-all", "#records button"])
def test_double_click_on_retry_does_not_cancel(page, url, image_path, button_selector):
    page.goto(url)
    page.route(LOCATE_MANY_PATTERN, lambda route: route.abort(), times=1)
    page.set_input_files("#files", image_path)
    expect(page.locator("#records")).to_contain_text("cannot be reached")
    pending_routes = []
    page.route(LOCATE_MANY_PATTERN, lambda route: pending_routes.append(route))
    page.hover(button_selector)
    for click_count in (1, 2):
        page.mouse.down(click_count=click_count)
        page.mouse.up(click_count=click_count)
        expect(page.locator("#records button")).to_have_text("Cancel")
    (route,) = pending_routes
    route.continue_()
    expect(page.locator("#records")).to_contain_text("score")


def test_upload_error_is_shown_above_the_list(page, url, image_directory, image_path):
    page.goto(url)
    page.set_input_files("#files", image_path)
    expect(page.locator("#records a")).to_have_count(1)
    page.route(LOCATE_MANY_PATTERN, lambda route: route.abort())
    page.set_input_files("#files", sorted((image_directory / "many").iterdir())[:2])
    alert = page.locator("#upload-errors")
    expect(alert).to_have_text("2 photos not examined: The server cannot be reached. Check that it is running.")
    expect(alert).to_be_in_viewport()
    assert alert.bounding_box()["y"] < page.locator("#records").bounding_box()["y"]
    page.unroute(LOCATE_MANY_PATTERN)
    page.click("#retry-all")
    expect(page.locator("#records a")).to_have_count(3)
    expect(alert).to_be_hidden()


def test_upload_is_retried_after_valid_api_key(page, start_server, image_path):
    with start_server("--api-key", "sésame") as (process, server_url):
        page.goto(server_url)
        page.set_input_files("#files", image_path)
        expect(page.locator("#records")).to_contain_text("Enter the API key")
        page.fill("#api-key", "wrong ✓")
        expect(page.locator("#records")).to_contain_text("The API key is wrong")
        page.fill("#api-key", "sésame")
        expect(page.locator("#records")).to_contain_text("score")
        process.kill()
        process.wait()
        page.click("#records a")
        expect(page.locator("#notice")).to_have_text("The server cannot be reached. Check that it is running. Retry")


@pytest.mark.parametrize(
    ("route_handler", "expected_message"),
    [
        (lambda route: route.abort(), "cannot be reached"),
        (lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>"), "gave no result (status 502)"),
        (lambda route: route.fulfill(status=200, body="<h1>Sign in</h1>"), "gave no result (status 200)"),
        (lambda route: route.fulfill(status=503, json={"detail": "The engine failed."}), "The engine failed."),
    ],
    ids=["aborted", "502", "captive portal", "503"],
)
def test_failed_upload_shows_error_and_can_be_retried(page, url, image_path, route_handler, expected_message):
    page.goto(url)
    page.route(LOCATE_MANY_PATTERN, route_handler, times=1)
    page.set_input_files("#files", image_path)
    expect(page.locator("#records")).to_contain_text(expected_message)
    page.click("#records >> text=Retry")
    expect(page.locator("#records")).to_contain_text("score")


def test_upload_is_retried_after_429(page, url, image_path):
    page.goto(url)
    page.route(LOCATE_MANY_PATTERN, lambda route: route.fulfill(status=429, headers={"Retry-After": "1"}), times=1)
    page.set_input_files("#files", image_path)
    expect(page.locator("#records")).to_contain_text("The server is busy")
    expect(page.locator("#records")).to_contain_text("score")


def test_unresponsive_request_can_be_canceled_and_times_out(page, url, image_directory):
    page.clock.install()
    page.goto(url)
    page.route(LOCATE_MANY_PATTERN, lambda _: None)
    page.set_input_files("#files", sorted((image_directory / "many").iterdir())[:6])
    expect(page.locator("#counts")).to_contain_text("6 still waiting")
    page.clock.fast_forward(11_000)
    expect(page.locator("#records li").first).to_contain_text("has not answered yet")
    page.click("#records >> text=Cancel")
    expect(page.locator("#records li").first).to_contain_text("Cancelled")
    page.clock.fast_forward(140_000)
    expect(page.locator("#records")).to_contain_text("did not answer in time")
    page.click("#cancel-all")
    expect(page.locator("#counts")).to_contain_text("6 not examined, 0 still waiting")
    page.unroute(LOCATE_MANY_PATTERN)
    page.click("#retry-all")
    expect(page.locator("#records a")).to_have_count(6)
