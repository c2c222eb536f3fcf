"""Define the `forgedeploy eval` command."""

from typing import Any

import click

import forgedeploy
from forgedeploy.cli import options
from forgedeploy.cli.terminal import Json, exit_if, print_lines, print_result, print_table, print_truncated
from forgedeploy.evaluation.tables import make_result_tables


@click.command("eval")
@click.argument("model")
@options.make_data_option(required=True)
@click.option("--out", metavar="DIR", help="Write evaluation.json, .csv and .html here.")
@click.option("--against", metavar="OTHER", help="Compare with another model, image by image.")
@options.make_named_numbers_option("--min", "minimum", help="Exit with 1 if a metric is lower, as in image_auc=0.8.")
@options.make_named_numbers_option(
    "--max", "maximum", help="Exit with 1 if a metric is higher, as in false_alarm_rate=0.05."
)
@click.option("--by", multiple=True, metavar="COLUMN", help="Also report the metrics for each value of this column.")
@click.option(
    "--split",
    type=click.Choice(["test", "validation", "train", "all"]),
    help="The rows to score, if the manifest has a split column.  [default: test]",
)
@click.option("--robustness", is_flag=True, help="Also score under the DFST-UNet paper's distortions, and JPEG 70.")
@click.option("--include-seen", is_flag=True, help="Also score images used for training or threshold calibration.")
@options.backend
@options.device
@options.as_json
def evaluate(as_json: bool, **settings: Any) -> None:
    """Score a model on images with masks or labels."""
    result = forgedeploy.evaluate(**settings)
    print_result(result, as_json, _print_evaluation)
    exit_if(result["skipped"] or result["misses"])


def _print_evaluation(result: Json) -> None:
    for table in make_result_tables(result):
        print_table(table.rows)
    synthetic_count = (result["detection_rate"] or {}).get("synthetic")
    print_lines(
        f"{result['forged']} forged{f' ({synthetic_count} synthetic)' if synthetic_count else ''} "
        f"and {result['authentic']} authentic photos, "
        f"{result['skipped']} skipped, {result['left_out']} excluded as training or calibration data, "
        f"on {result['backend']} ({result['precision']})."
    )
    other_result = result.get("against")
    if other_result and other_result["flipped"] is None:
        print_lines(
            "Verdicts were not compared.",
            *(
                f"{label}: {summary['verdict']}"
                for label, summary in (("This model", result), ("The other model", other_result))
                if summary["threshold"] is None
            ),
        )
    elif other_result:
        print_lines(f"{len(other_result['flipped'])} verdicts differ from the other model's.")
        print_truncated(list(map(_describe_flipped_verdict, other_result["flipped"])))
    print_lines(*(f"MISSED: {violation}" for violation in result["misses"]))


def _describe_flipped_verdict(record: Json) -> str:
    label, flagging_model = "forged" if record["forged"] else "authentic", "this" if record["flagged"] else "the other"
    return f"{record['image']}: {label}, and flagged only by {flagging_model} model"
