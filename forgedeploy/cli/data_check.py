"""Define the `forgedeploy data check` command."""

import click

import forgedeploy
from forgedeploy.cli import options
from forgedeploy.cli.terminal import Json, exit_if, print_lines, print_result, print_truncated


@click.group("data")
def data_group() -> None:
    """Work with datasets."""


@data_group.command()
@click.argument("data", nargs=-1, required=True)
@click.option("--sheet", default="contact-sheet.jpg", metavar="FILE.jpg", help="The contact sheet to write.")
@options.group_by
@options.as_json
def check(data: tuple[str, ...], sheet: str, group_by: str | None, as_json: bool) -> None:
    """Report a dataset's image-mask pairs, skipped files, mask areas and leakage.

    Pass several datasets, such as a training and a test set, to detect leakage between them.
    """
    report = forgedeploy.check_data(data, sheet, group_by=group_by)
    print_result(report, as_json, _print_report)
    exit_if(report["skipped"])


def _print_report(report: Json) -> None:
    print_lines(*(f"{path}: {layout}" for path, layout in report["layouts"].items()))
    print_lines(
        f"{report['forged']} pairs and {report['authentic']} authentic photos, from {report['hosts']} source images. "
        f"{report['duplicate_files']} duplicate files."
    )
    if report["forged_without_masks"]:
        print_lines(f"Forgeries with a label and no mask: {report['forged_without_masks']}.")
    if mask_area := report["mask_area"]:
        print_lines(
            f"Mask area: {mask_area['least']:.2%} to {mask_area['most']:.1%}, median {mask_area['median']:.1%}."
        )
    if large_mask_count := report["masks_over_half"]:
        print_lines(
            f"Masks that cover over half their image: {large_mask_count}. Check the contact sheet for inversion."
        )
    print_lines(f"{report['skipped']} skipped.")
    print_truncated([f"{skip['image']}: {skip['reason']}" for skip in report["skips"]])
    print_lines(f"{report['ignored']} other files ignored.")
    print_truncated([f"{record['file']}: {record['reason']}" for record in report["ignored_files"]])
    print_lines(f"{len(report['leaks'])} photos leak between splits.")
    print_truncated(
        [f"{leak['between']}, {leak['reason']}: {leak['other']} and {leak['image']}" for leak in report["leaks"]]
    )
    print_lines(f"Contact sheet: {report['sheet']}")
