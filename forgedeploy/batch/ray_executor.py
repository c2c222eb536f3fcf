"""This module runs a batch job on Ray Data, with one actor per GPU, or one per node if there is no GPU.

The model and the images must be at the same paths on every node. Results are returned to the driver process.
"""

import json
import logging
import os
import site
import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path
from sys import stderr
from typing import Any

from forgedeploy.batch.tasks import Task, TaskResult, run_tasks
from forgedeploy.errors import BackendError, ForgedeployError, UsageError
from forgedeploy.loading import load, open_model, resolve_model_path
from forgedeploy.utils.files import get_cache_directory

_BLOCK_SIZE = 128
"""Tasks per Ray block: enough to fill both execution slots of a GPU while as many images are being decoded."""


class _Worker:
    """This Ray actor loads the model on its first call and runs blocks of JSON-encoded tasks."""

    def __init__(
        self, model: str, backend: str | None, identity: str, outputs: Collection[str], threshold: float | None
    ) -> None:
        self._threshold = threshold
        self._load_arguments, self._identity, self._outputs = (model, backend), identity, outputs
        self._localizer: Any = None

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        if self._localizer is None:  # Ray would retry a failure in __init__ indefinitely.
            self._localizer = load(*self._load_arguments).with_threshold(self._threshold)
        if self._localizer.identity != self._identity:
            raise BackendError(f"{self._load_arguments[0]} differs between nodes. Copy the same model to every node.")
        tasks = [Task(*json.loads(text)) for text in batch["task"]]
        task_results = list(run_tasks(self._localizer, tasks, self._outputs))
        # Encode as JSON and hex, because Arrow would coerce the rows' types and NumPy would trim trailing zero bytes.
        return {
            "outcome": [
                json.dumps([row, {kind: data.hex() for kind, data in output_images.items()}, is_reused])
                for row, output_images, is_reused in task_results
            ]
        }


class RayExecutor:
    """The executor distributes tasks over a Ray cluster whose workers load `model` with `backend`."""

    def __init__(self, ray: Any, model: Path, backend: str | None) -> None:
        self._ray, self._model, self._backend = ray, str(resolve_model_path(model).resolve()), backend
        model_source = open_model(model)
        self.card, self.identity = model_source.card, model_source.identity

    def run_tasks(
        self, tasks: Sequence[Task], outputs: Collection[str], threshold: float | None
    ) -> Iterator[TaskResult]:
        """Yield a result with the images named in `outputs` for each page of `tasks`, in no guaranteed order.

        `threshold` overrides the model's decision threshold unless it is None.
        """
        if not tasks:
            return
        ray = self._ray
        gpu_count = int(ray.cluster_resources().get("GPU", 0))
        node_cpu_counts = [
            node["Resources"]["CPU"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")
        ]
        actor_resources = {"num_gpus": 1} if gpu_count else {"num_cpus": min(node_cpu_counts, default=1)}
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = context.print_on_execution_start = False
        task_dataset = ray.data.from_items(
            [{"task": json.dumps(task)} for task in tasks], override_num_blocks=-(-len(tasks) // _BLOCK_SIZE)
        )
        result_dataset = task_dataset.map_batches(
            _Worker,
            fn_constructor_args=(self._model, self._backend, self.identity, tuple(outputs), threshold),
            batch_size=_BLOCK_SIZE,
            compute=ray.data.ActorPoolStrategy(min_size=1, max_size=gpu_count or len(node_cpu_counts) or 1),
            **actor_resources,
        )
        try:
            for item in result_dataset.iter_rows():
                row, output_images, is_reused = json.loads(item["outcome"])
                yield TaskResult(row, {kind: bytes.fromhex(text) for kind, text in output_images.items()}, is_reused)
        except (ray.exceptions.RayError, ForgedeployError) as error:
            cause = str(error).strip().splitlines()[-1]
            raise BackendError(
                f"A Ray worker failed: {cause} Completed rows are saved; run the command again to resume."
            ) from error


@contextmanager
def _use_local_environment() -> Iterator[None]:
    """Set environment variables that restrict a local Ray instance to the loopback interface.

    Unless the home directory contains a cluster configuration file, Ray's head node queries the cloud providers'
    metadata addresses, even with usage statistics disabled.
    """
    with tempfile.TemporaryDirectory() as temporary_home:
        Path(temporary_home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        preserved_paths = {"FORGEDEPLOY_CACHE": str(get_cache_directory()), "PYTHONUSERBASE": site.getuserbase()}
        overrides = preserved_paths | {"HOME": temporary_home, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        previous_values = {name: os.environ[name] for name in overrides if name in os.environ}
        os.environ.update(overrides)
        try:
            yield
        finally:
            for name in overrides:
                del os.environ[name]
            os.environ.update(previous_values)


def _make_ray_client_error(address: str) -> UsageError:
    return UsageError(
        f"--ray {address} connects through Ray Client (ray://), which Ray Data does not support. "
        "Run the command on a node of the cluster with --ray auto, or through `ray job submit`."
    )


@contextmanager
def connect_to_cluster(address: str, model: object, backend: str | None) -> Iterator[RayExecutor]:
    """Connect to the Ray cluster at `address` ("local" starts one) and yield an executor for the path `model`."""
    if not isinstance(model, str | os.PathLike):
        raise UsageError("With `ray`, `model` must be a path, not a Localizer, because each worker loads it.")
    if (os.environ.get("RAY_ADDRESS", "") if address == "auto" else address).startswith("ray://"):
        raise _make_ray_client_error(address)
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    with ExitStack() as stack:
        stack.enter_context(redirect_stdout(stderr))
        if address == "local":
            stack.enter_context(_use_local_environment())
        try:
            import ray
            import ray.data
            import ray.util.client
        except ImportError:
            raise UsageError("--ray requires Ray Data. Install it with: pip install 'ray[data]'") from None
        if ray.util.client.ray.is_connected():
            raise _make_ray_client_error(address)
        executor = RayExecutor(ray, Path(model), backend)
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        if not ray.is_initialized():
            init_options = {"include_dashboard": False} if address == "local" else {}
            try:
                ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **init_options)
            except (ConnectionError, ValueError) as error:
                raise BackendError(
                    f"No Ray cluster is reachable at {address} ({error}). Check the address, or use --ray local."
                ) from None
            stack.callback(ray.shutdown)
        yield executor
