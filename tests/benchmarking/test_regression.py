import pytest

from forgedeploy.benchmarking.regression import compare_with_baseline

BASELINE = {
    "model": "fltnet",
    "machine": "machine A",
    "ratios": {"batch 1": 2.0},
    "structure": {"layers": 35, "fused_attentions": 2, "int8_share on openvino": 0.98},
}


@pytest.mark.parametrize(
    ("overrides", "expected_prefixes"),
    [
        ({"ratios": {"batch 1": 2.2}}, []),
        ({"ratios": {"batch 1": 2.6}}, ["batch"]),
        ({"ratios": {"batch 1": 9.0}, "machine": "machine B"}, ["no"]),
        ({"ratios": {"batch 8": 2.0}}, ["batch", "batch"]),
        ({"structure": {"layers": 30, "fused_attentions": 3, "int8_share on openvino": 0.99}}, []),
        (
            {"structure": {"layers": 36, "fused_attentions": 1}, "machine": "machine B"},
            ["no", "layers", "fused_attentions", "int8_share"],
        ),
    ],
)
def test_compare_with_baseline_lists_regressions(overrides, expected_prefixes):
    assert [
        line.split()[0] for line in compare_with_baseline(BASELINE | overrides, BASELINE, 0.15)["regressions"]
    ] == expected_prefixes
