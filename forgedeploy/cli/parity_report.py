"""Print the parity report for `build`, `verify` and `demo`."""

from forgedeploy.cli.terminal import Json, format_number, print_lines, print_table
from forgedeploy.parity.report import Status


def print_parity_report(report: Json) -> None:
    """Print `report`, the JSON form of a `ParityReport`, as a table followed by notes."""
    rows = [
        [
            "Artefact",
            "Backend",
            "Ran in",
            "MB",
            "Max\nerror",
            "Mean\nerror",
            "Pixels\nflipped",
            "Verdicts\nflipped",
            "F1\nchange",
            "AUC\nchange",
            "ms",
            "Speed-\nup",
            "Status",
        ]
    ]
    format_specs = {
        "max_error": ".1e",
        "mean_error": ".1e",
        "flipped_pixels": ".3%",
        "flipped_verdicts": "d",
        "f1_change": "+.4f",
        "auc_change": "+.4f",
    }
    for check in report["checks"]:
        differences = [
            format_number((check["difference"] or {}).get(key), format_spec)
            for key, format_spec in format_specs.items()
        ]
        timing = format_number(check["latency_ms"], ".1f"), format_number(check["speed_up"], ".1f", "×")
        status = "built, not verified" if check["status"] == Status.NOT_VERIFIED and check["size"] else check["status"]
        rows.append(
            [
                check["artefact"],
                check["backend"],
                check["precision"] or "–",
                f"{check['size'] / 1e6:.1f}",
                *differences,
                *timing,
                status,
            ]
        )
    print_table(rows)
    print_lines(
        *(
            f"{check['artefact']} on {check['backend']}: {'; '.join(check['notes'])}"
            for check in report["checks"]
            if check["notes"]
        )
    )
    if any(check["status"] == Status.NOT_VERIFIED and check["backend"] == "tensorrt" for check in report["checks"]):
        print_lines("A TensorRT engine is checked against the golden samples when it is first loaded on a GPU.")
    if "gate" in report:
        print_lines(
            f"Compared with PyTorch on the CPU in FP32 ({format_number(report.get('pytorch_ms'), '.0f', ' ms')}) "
            f"over {report['gate']['photos']} {report['gate']['origin']}."
        )
    for name, engine in report.get("engines", {}).items():
        activation_memory = format_number(engine["activation_bytes"] and engine["activation_bytes"] / 1e6, ".1f", " MB")
        print_lines(
            f"{name}: {format_number(engine['layers'], 'd')} layers, "
            f"{format_number(engine['fused_attentions'], 'd')} fused attentions, "
            f"{activation_memory} of activations ({engine['library']})."
        )
    for key, label in (
        ("kept_in_fp32", "Kept in FP32 to avoid overflow"),
        ("kept_in_fp16", "Excluded from INT8 as sensitive to quantization"),
    ):
        if report.get(key):
            print_lines(f"{label}: {', '.join(report[key])}.")
    if approximations := report.get("shortcuts"):
        print_lines(f"Approximations, which --exact disables: {'; '.join(approximations)}.")
    if int8_fractions := report.get("int8_share"):
        print_lines(
            "Linear and convolution multiply-adds in INT8: "
            + ", ".join(f"{fraction:.1%} in {name}" for name, fraction in int8_fractions.items())
            + "."
        )
    if speedup := report.get("int8_speed_up_over_fp16"):
        print_lines(f"INT8 runs at {speedup:.2f}× the speed of FP16 here.")
    print_lines(*report["notes"], "The parity check passed." if report["passed"] else "The parity check FAILED.")
    if "bundle" in report:
        print_lines(f"Wrote {report['bundle']}.")
