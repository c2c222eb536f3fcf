"""The compile stage, which builds a bundle's TensorRT plans (serialized engines), and the choice between them."""

from collections.abc import Sequence
from typing import NamedTuple

from forgedeploy.errors import BackendError
from forgedeploy.export.bundle_files import copy_bundle
from forgedeploy.parity.report import Cause, ParityResult, Status
from forgedeploy.parity.verifier import VerificationRun
from forgedeploy.runtime.backends.base import translate_runtime_errors
from forgedeploy.runtime.bundle import GRAPH, PLAN, PLUGIN_PLAN, Bundle
from forgedeploy.runtime.profiles import as_profiles
from forgedeploy.runtime.trt_builder import Plan, build_plan, get_plugin_unavailable_reason
from forgedeploy.runtime.trt_library import TensorRtLibrary, select_builder_library

PLUGIN_CHOICES = ("auto", "on", "off")


class Compilation(NamedTuple):
    """The `bundle` that holds the built `plans`, which are keyed by file name, and a result for each unbuilt plan."""

    bundle: Bundle
    plans: dict[str, Plan]
    unbuilt_results: list[ParityResult]


def add_plan(bundle: Bundle, plugins: bool = False, device_index: int = 0) -> Plan:
    """Build a plan for GPU `device_index`, with plugins if `plugins`, add it to `bundle` and return it."""
    if not isinstance(library := select_builder_library(device_index), TensorRtLibrary):
        raise BackendError(f"No TensorRT plan can be built: {library}.")
    with translate_runtime_errors("tensorrt"):
        plan = build_plan(library, bundle.read(GRAPH), as_profiles(bundle.profiles), device_index, plugins)
    bundle.add_file(name := PLUGIN_PLAN if plugins else PLAN, plan.content)
    bundle.report.setdefault("engines", {})[name] = plan.metadata
    return plan


def compile_plans(bundle: Bundle, plugins: str, device_index: int) -> Compilation:
    """Return a copy of `bundle` with plans for GPU `device_index`. `plugins` is one of `PLUGIN_CHOICES`.

    A plan that cannot be built leaves the ONNX graphs usable.
    """
    if not isinstance(library := select_builder_library(device_index), TensorRtLibrary):
        note = f"not built, since {library}; a machine with a GPU builds one on first load"
        return Compilation(bundle, {}, [ParityResult(PLAN, "tensorrt", 0, notes=[note])])
    bundle, plans, unbuilt_results = copy_bundle(bundle), {}, []
    with_plugins = plugins == "on" or (plugins == "auto" and not get_plugin_unavailable_reason(device_index))
    for name in [PLAN, PLUGIN_PLAN] if with_plugins else [PLAN]:
        try:
            plans[name] = add_plan(bundle, name == PLUGIN_PLAN, device_index)
        except BackendError as error:
            optional = name == PLUGIN_PLAN and plugins == "auto"
            unbuilt_results.append(
                ParityResult(name, "tensorrt", 0).with_failure([str(error)], Cause.RUNTIME, optional)
            )
    return Compilation(bundle, plans, unbuilt_results)


def reject_slower_plugins(runs: Sequence[VerificationRun]) -> list[VerificationRun]:
    """Return `runs` with the plugin plan unused, unless it was measured to be faster than the plan without plugins."""
    baseline_ms = next((run.result.latency_ms for run in runs if run.result.artefact == PLAN), None)

    def is_slower_plugin_plan(result: ParityResult) -> bool:
        is_faster = result.latency_ms and (not baseline_ms or result.latency_ms < baseline_ms)
        return result.artefact == PLUGIN_PLAN and not is_faster

    return [
        run.with_result(status=Status.NOT_USED, notes=run.result.notes or ["no faster than the plan without plugins"])
        if is_slower_plugin_plan(run.result)
        else run
        for run in runs
    ]
