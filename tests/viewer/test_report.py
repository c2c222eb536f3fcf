import csv
import hashlib
import io
import re
import shutil

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

import forgedeploy
from forgedeploy.batch import report
from forgedeploy.utils.output_directory import lock_output_directory
from tests.helpers import make_image, read_result_rows, save_image, write_dataset

ROW_SELECTOR = "#records li"


def open_detail_view(page, search):
    """Open the first record that matches `search`, and wait for its image."""
    page.fill("#search", search)
    page.click("#records a")
    page.wait_for_selector("#viewport img")


def download_file(page, button_selector):
    """Click `button_selector`, and return the downloaded file's name and content."""
    with page.expect_download() as download:
        page.click(button_selector)
    return download.value.suggested_filename, download.value.path().read_bytes()


def rewrite_report(directory, rows, metadata):
    """Replace the report in `directory`, an output directory of `locate`, with one for `rows`. Return its URL."""
    with lock_output_directory(directory, "locate") as output_directory:
        report.write_report(output_directory, rows, rows, metadata, "model", None, [])
    return (directory / "report.html").as_uri()


@pytest.fixture
def single_result_directory(localizer, tmp_path):
    """Return the output directory of `locate` for one 150 x 100 image, `tmp_path / "a.png"`."""
    forgedeploy.locate(localizer, save_image(tmp_path / "a.png", make_image(1, 100, 150)), tmp_path / "out")
    return tmp_path / "out"


def count_pdf_pages(page, paper_format):
    margin = dict.fromkeys(["top", "right", "bottom", "left"], "0.5in")
    return len(re.findall(rb"/Type /Page\b", page.pdf(format=paper_format, margin=margin)))


def test_list_sorts_searches_and_filters(page, report_path, find_accessibility_violations):
    page.goto(report_path.as_uri())
    rows = sorted(
        (row for row in read_result_rows(report_path.parent) if not row["error"]), key=lambda row: -row["score"]
    )
    flagged_count = sum(row["forged"] for row in rows)
    assert (
        page.inner_text("#counts")
        == f"123 photos: {flagged_count} flagged, {122 - flagged_count} not flagged, 1 unreadable, 1 other file"
    )
    assert page.locator("#records strong").all_inner_texts() == [row["name"].split("/")[-1] for row in rows[:50]]
    assert find_accessibility_violations() == []
    page.fill("#search", "  img_0001 ")
    assert page.locator("#records .muted").all_inner_texts() == ["smith", "jones"]
    page.fill("#search", "nothing like it")
    assert "No photos found (matching “nothing like it”)" in page.inner_text("#list-status")
    page.fill("#search", "")
    page.select_option("#filter", "Unreadable")
    assert page.inner_text("#records strong") == "<img src=x onerror=f()>.jpg" and "not a readable" in page.inner_text(
        ROW_SELECTOR
    )


def test_detail_view_zooms_pans_and_switches_layers(page, report_path, find_accessibility_violations):
    page.goto(report_path.as_uri())
    open_detail_view(page, "smith")
    region = next(row for row in read_result_rows(report_path.parent) if row["name"] == "smith/IMG_0001.jpg")[
        "regions"
    ][0]
    assert (
        page.locator("#viewport img").evaluate("image => image.naturalWidth") == 2048
        and page.inner_text("#notice") == ""
    )
    assert (
        page.locator("#viewport img").get_attribute("src").startswith("./smith/IMG_0001.jpg.photo.jpg?")
        and find_accessibility_violations() == []
    )
    page.click("#regions button")
    marker, viewport = (page.locator(selector).bounding_box() for selector in (".marker", "#viewport"))
    assert max(marker["width"] / viewport["width"], marker["height"] / viewport["height"]) == pytest.approx(
        0.6, abs=0.01
    )
    layer_stack = page.locator(".layer-stack").bounding_box()
    assert (marker["x"] - layer_stack["x"]) / layer_stack["width"] == pytest.approx(region["x"] / 2048, abs=0.002)
    page.click("text=100%")
    before = page.locator(".layer-stack").bounding_box()
    page.mouse.move(viewport["x"] + 200, viewport["y"] + 100)
    page.mouse.down()
    page.mouse.move(viewport["x"] + 300, viewport["y"] + 150)
    page.mouse.up()
    after = page.locator(".layer-stack").bounding_box()
    assert (before["width"], after["x"] - before["x"], after["y"] - before["y"]) == pytest.approx(
        (2048, 100, 50), abs=1
    )
    page.mouse.wheel(0, -200)
    expect(page.locator("#zoom")).to_have_text("150%")
    screenshots = set()
    for mode in ("Original", "Heat map", "Mask", "Side by side"):
        page.click(f"#display-modes >> text='{mode}'")
        screenshots.add(page.locator("#viewport").screenshot())
    assert (
        len(screenshots) == 4
        and len(
            set(
                page.locator("#viewport .layer-stack").evaluate_all(
                    "elements => elements.map(element => element.style.cssText)"
                )
            )
        )
        == 1
    )


def test_csv_mask_and_print_exports_match_results(page, report_path, localizer, image_directory):
    page.goto(report_path.as_uri())
    page.fill("#search", "IMG_0001")
    csv_rows = list(csv.DictReader(io.StringIO(download_file(page, "#csv")[1].decode("utf-8-sig"))))
    result = localizer.locate(image_directory / "smith/IMG_0001.jpg")
    assert [row["folder"] for row in csv_rows] == ["smith", "jones"] and float(csv_rows[0]["score"]) == result.score
    open_detail_view(page, "smith")
    assert download_file(page, "#download-mask")[1] == (report_path.parent / "smith/IMG_0001.jpg.mask.png").read_bytes()
    verdict = page.inner_text("#verdict")
    page.fill("#threshold", "0.2")
    mask = Image.open(io.BytesIO(download_file(page, "#download-mask")[1]))
    assert mask.mode == "L" and set(np.unique(mask)) == {0, 255} and page.inner_text("#verdict") == verdict
    assert np.mean((np.asarray(mask) > 0) != (result.probability > 0.2)) < 0.1 * np.mean(
        result.mask != (result.probability > 0.2)
    )
    assert len(re.findall(rb"/Type /Page\b", page.pdf())) == 1
    page.emulate_media(media="print")
    expect(page.locator("#print-layout .pane > span")).to_have_text(["Original", "Heat map", "Mask"])
    assert all(text in page.inner_text("body") for text in (csv_rows[0]["sha256"], localizer.identity, "aims at 5%"))


def test_back_navigation_restores_list_state(page, report_path):
    page.goto(report_path.as_uri())
    page.select_option("#filter", "Not flagged")
    page.fill("#search", "many")
    page.click("#next-page")
    names = page.locator("#records strong").all_inner_texts()
    page.locator("#records a").nth(30).scroll_into_view_if_needed()
    scroll_offset = page.evaluate("scrollY")
    page.locator("#records a").nth(30).click()
    expect(page.locator("#name")).to_have_text(names[30])
    # An image that is not flagged opens without an overlay.
    assert page.get_attribute("#display-modes [aria-pressed=true]", "value") == "original"
    page.click("#next")
    expect(page.locator("#name")).to_have_text(names[31])
    page.go_back()
    expect(page.locator("#page-number")).to_have_text("Page 2 of 3")
    assert page.evaluate("scrollY") == scroll_offset > 0
    page.reload()
    assert page.locator("#records strong").all_inner_texts() == names and page.input_value("#search") == "many"


def test_printing_includes_all_filtered_rows(page, report_path):
    page.goto(report_path.as_uri())
    page.fill("#search", "many")
    assert len(re.findall(rb"/Subtype /Image", page.pdf())) == 120
    page.emulate_media(media="print")
    expect(page.locator(ROW_SELECTOR)).to_have_count(120)
    assert "Showing 120 of 124 (matching “many”)" in page.inner_text("body")


def test_report_without_output_files_uses_inline_images(page, report_path, tmp_path):
    page.goto((tmp_path / shutil.copy(report_path, tmp_path)).as_uri())
    open_detail_view(page, "smith")
    assert page.locator("#viewport img").evaluate("image => image.naturalWidth") == 384
    assert "reduced copy" in page.inner_text("#notice") and page.locator("#viewport canvas").count() == 1
    assert download_file(page, "#download-mask")[1] == (report_path.parent / "smith/IMG_0001.jpg.mask.png").read_bytes()


def test_keyboard_navigation_works_in_mobile_viewport(page, report_path, find_accessibility_violations):
    page.set_viewport_size({"width": 360, "height": 640})
    page.goto(report_path.as_uri())

    def move_focus_to(selector):
        for _ in range(25):
            page.keyboard.press("Tab")
            if page.evaluate("selector => document.activeElement.matches(selector)", selector):
                return
        pytest.fail(f"{selector} did not receive focus within 25 Tab presses")

    move_focus_to("#search")
    page.keyboard.type("IMG_0001")
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    move_focus_to("#records a")
    page.keyboard.press("Enter")
    page.wait_for_selector("#viewport img")
    move_focus_to("#viewport")
    page.keyboard.press("1")
    before = page.locator(".layer-stack").bounding_box()["x"]
    page.keyboard.press("ArrowRight")
    assert page.locator(".layer-stack").bounding_box()["x"] == before - 80
    move_focus_to("#regions button")
    page.keyboard.press("Enter")
    expect(page.locator(".marker")).to_be_in_viewport()
    assert page.evaluate("document.documentElement.scrollWidth") == 360 and find_accessibility_violations() == []
    page.keyboard.press("n")
    expect(page.locator("#directory")).to_have_text("jones")
    page.keyboard.press("Escape")
    expect(page.locator("#records a").last).to_be_focused()


def test_large_report_paginates_and_formats_scores_near_threshold(
    page, single_result_directory, localizer, monkeypatch
):
    markup, metadata = "<!--<script></script>", localizer.card.with_threshold(0.99)
    monkeypatch.setattr(report, "MAX_EMBEDDED_IMAGES", 3)
    (template_row,) = read_result_rows(single_result_directory)
    scores = [0.9901, 0.99, 0.9899, *np.linspace(0, 0.9, 9997).tolist()]
    rows = [
        template_row
        | {
            "name": f"={index}",
            "path": f"/={index}",
            "score": score,
            "forged": score > 0.99,
            "columns": {"note": markup},
        }
        for index, score in enumerate(scores)
    ]
    page.goto(rewrite_report(single_result_directory, rows, metadata))
    assert page.locator(ROW_SELECTOR).count() == 50 and page.inner_text("#page-number") == "Page 1 of 200"
    assert [text.split("\n")[-1] for text in page.locator(ROW_SELECTOR).all_inner_texts()[:3]] == [
        "Flagged · score 0.9901, above the threshold of 0.9900",
        "Not flagged · score 0.990, not above the threshold of 0.990",
        "Not flagged · score 0.9899, not above the threshold of 0.9900",
    ]
    open_detail_view(page, "=1234")  # This row has no inline images, so they load from the report's directory.
    page.click("#display-modes >> text='Heat map'")
    assert page.locator("#viewport img").count() == 2 and markup in page.inner_text("#details")
    page.go_back()
    assert b'"\'=1234"' in download_file(page, "#csv")[1]


def test_keys_zoom_and_pan_right_after_opening_a_record_or_region(page, report_path):
    def get_left_edge():
        return page.locator(".layer-stack").bounding_box()["x"]

    page.goto(report_path.as_uri())
    open_detail_view(page, "smith")
    for control in (None, "#regions button"):
        if control:
            page.click(control)
        page.keyboard.press("1")
        page.keyboard.press("+")
        expect(page.locator("#zoom")).to_have_text("150%")
        left_edge = get_left_edge()
        page.keyboard.press("ArrowLeft")
        assert get_left_edge() == pytest.approx(left_edge + 80, abs=1)
        page.keyboard.press("0")
    page.press("#opacity", "ArrowLeft")
    assert page.input_value("#opacity") == "0.55"
    page.keyboard.press("Escape")
    page.press("#search", "End")
    page.keyboard.type("-1")
    assert page.input_value("#search") == "smith-1"


def test_closing_detail_view_shows_the_last_opened_record(page, report_path):
    page.goto(report_path.as_uri())
    for row_index, key, expected_page in ((49, "n", "Page 2 of 3"), (0, "p", "Page 1 of 3")):
        page.locator("#records a").nth(row_index).click()
        expect(page.locator("#name")).to_be_focused()
        page.keyboard.press(key)
        name = page.inner_text("#name")
        page.keyboard.press("Escape")
        expect(page.locator("#page-number")).to_have_text(expected_page)
        expect(page.locator("#records a:focus")).to_contain_text(name)
        expect(page.locator("#records a:focus")).to_be_in_viewport(ratio=0.9)
    page.click("#records a")
    page.locator("#back:visible").evaluate("button => { button.click(); button.click(); }")
    expect(page.locator("#records a").first).to_be_focused()
    assert page.evaluate("navigation.currentEntry.index") == page.evaluate("navigation.entries().length") - 2


def test_mask_threshold_is_in_the_filename_and_resets_for_the_next_record(page, report_path):
    page.goto(report_path.as_uri())
    open_detail_view(page, "IMG_0001")
    page.fill("#threshold", "0.72")
    assert download_file(page, "#download-mask")[0] == "IMG_0001.jpg.threshold-0.72.mask.png"
    page.click("#next")
    assert page.input_value("#threshold") == "0.5"
    expected_content = (report_path.parent / "jones/IMG_0001.jpg.mask.png").read_bytes()
    assert download_file(page, "#download-mask") == ("IMG_0001.jpg.mask.png", expected_content)


@pytest.mark.parametrize(("width", "height"), [(4000, 3000), (3000, 4000)])
def test_case_sheet_with_20_regions_fits_one_page(page, single_result_directory, localizer, width, height):
    (row,) = read_result_rows(single_result_directory)
    row |= {
        "width": width,
        "height": height,
        "regions": [{"x": 1000 + index, "y": 1000, "width": 1200, "height": 1100} for index in range(20)],
        "columns": {"claim": "2024-0007", "adjuster": "Jones", "received": "2024-05-01"},
    }
    page.goto(rewrite_report(single_result_directory, [row], localizer.card))
    open_detail_view(page, "a.png")
    assert [count_pdf_pages(page, paper_format) for paper_format in ("A4", "Letter")] == [1, 1]
    page.emulate_media(media="print")
    expect(page.locator("#regions li:visible")).to_have_count(20)


@pytest.mark.parametrize("limit_name", ["MAX_EMBEDDED_IMAGES", "_MAX_INLINE_MASK_BYTES"])
def test_mask_that_is_not_inline_downloads_as_a_file(page, localizer, tmp_path, monkeypatch, limit_name):
    monkeypatch.setattr(report, limit_name, 0)
    monkeypatch.setattr(report.linked_files, "_MASKS_PER_ARCHIVE", 2)
    for index in range(3):
        save_image(tmp_path / f"in/{index}.png", make_image(index, 100, 150 + index))
    forgedeploy.locate(localizer, tmp_path / "in", output_directory := tmp_path / "out")
    page.goto((output_directory / "report.html").as_uri())
    expect(page.locator("#records img")).to_have_count(3)
    open_detail_view(page, "2.png")
    expected_content = (output_directory / "2.png.mask.png").read_bytes()
    assert download_file(page, "#download-mask") == ("2.png.mask.png", expected_content)
    assert len(page.context.pages) == 1
    monkeypatch.undo()
    forgedeploy.locate(localizer, tmp_path / "in", output_directory)
    assert not list(output_directory.glob("report.masks*"))


@pytest.mark.parametrize("embedded_count", [500, 0])
def test_kept_report_never_shows_a_replaced_image(page, localizer, tmp_path, monkeypatch, embedded_count):
    monkeypatch.setattr(report, "MAX_EMBEDDED_IMAGES", embedded_count)
    for seed, name in enumerate(["replaced.png", "unchanged.png"]):
        save_image(tmp_path / "in" / name, make_image(seed, 300, 400))
    forgedeploy.locate(localizer, tmp_path / "in", output_directory := tmp_path / "out")
    copy_path = shutil.copy(output_directory / "report.html", output_directory / "kept.html")
    forgedeploy.locate(localizer, save_image(tmp_path / "in/replaced.png", make_image(2, 300, 500)), output_directory)
    page.goto(copy_path.as_uri())
    expect(page.locator("#records img")).to_have_count(2 if embedded_count else 1)
    for name, expected_widths in (("unchanged", [400]), ("replaced", [384] if embedded_count else [])):
        page.click(f"#records >> text={name}.png")
        expect(page.locator("#name")).to_have_text(f"{name}.png")
        expect(page.locator("#notice")).not_to_have_text("Loading…")
        widths = page.locator("#viewport img").evaluate_all("images => images.map(image => image.naturalWidth)")
        assert widths[:1] == expected_widths and 500 not in widths
        assert ("has been replaced" in page.text_content("#notice")) == (name == "replaced")
        assert (page.get_attribute("#download-mask", "aria-disabled") == "true") == (not embedded_count)
        page.keyboard.press("Escape")


def test_report_and_csv_omit_the_directories_above_the_inputs(localizer, tmp_path):
    input_paths = [tmp_path / "secret-1/case", tmp_path / "secret-2/case", "/secret-3/missing.png"]
    for directory in input_paths[:2]:
        save_image(directory / "a.png", make_image())
    forgedeploy.locate(localizer, input_paths, tmp_path / "out", csv=True)
    csv_text, html = ((tmp_path / "out" / name).read_text("utf-8-sig") for name in ("results.csv", "report.html"))
    paths = [row["path"] for row in csv.DictReader(io.StringIO(csv_text))]
    assert paths == ["case/a.png", "case (2)/a.png", "missing.png"]
    assert "secret" not in csv_text + html and tmp_path.name not in csv_text + html


def test_evaluation_page_lists_misclassified_images(page, bundle, tmp_path, find_accessibility_violations):
    dataset_directory = write_dataset(tmp_path / "secret/my claims", 8, 6, size=150)
    (dataset_directory / "masks/f5.png").unlink()
    for subdirectory, name in (("images", "f1.jpg"), ("masks", "f1.png")):
        shutil.copy(
            dataset_directory / ("authentic/a5.jpg" if subdirectory == "images" else "masks/f0.png"),
            dataset_directory / subdirectory / name,
        )
    (dataset_directory / "authentic/a5.jpg").unlink()
    shutil.move(dataset_directory / "images/f2.jpg", dataset_directory / "authentic/edited.jpg")
    result = forgedeploy.evaluate(bundle, dataset_directory, tmp_path / "e")
    page.goto((tmp_path / "e/evaluation.html").as_uri())
    assert "On my claims" in page.inner_text(
        "main"
    ) and f"The threshold is {result['threshold']:.4f}" in page.inner_text("main")
    assert page.inner_text("#skipped-samples") == "images/f5.jpg: no mask" and find_accessibility_violations() == []
    for filter_label, forged, expected in (("False alarms", False, "edited.jpg"), ("Misses", True, "f1.jpg")):
        page.select_option("#filter", filter_label)
        misclassified = {
            row["image"].split("/")[-1] for row in result["images"] if row["forged"] == forged != row["flagged"]
        }
        assert set(page.locator("#records strong").all_inner_texts()) == misclassified >= {expected}
    assert "secret" not in (tmp_path / "e/evaluation.html").read_text()
    open_detail_view(page, hashlib.sha256((dataset_directory / "images/f1.jpg").read_bytes()).hexdigest())
    assert page.inner_text("#name") == "f1.jpg"
    page.click("text=Side by side")
    assert page.locator("#viewport .pane > span").all_inner_texts() == ["Original", "Heat map", "Mask", "True mask"]
    assert "Missed: known to be forged" in page.inner_text("#verdict")
    assert count_pdf_pages(page, "Letter") == 1
