"""Resolve a model argument to a checkpoint or a bundle, open it, and create a `Localizer` for it."""

from pathlib import Path
from typing import TYPE_CHECKING

from forgedeploy import hardware
from forgedeploy.errors import ArtefactError, UsageError
from forgedeploy.export.lazy_bundle import LazyBundle
from forgedeploy.metadata import BEST_CHECKPOINT_NAME, STARTER_NAME
from forgedeploy.runtime.backend_selection import is_installed, open_backend
from forgedeploy.runtime.backends import BACKENDS
from forgedeploy.runtime.backends.base import LoadOptions
from forgedeploy.runtime.bundle import MANIFEST, Bundle
from forgedeploy.runtime.localizer import Localizer
from forgedeploy.utils.checkpoint_file import CheckpointFile
from forgedeploy.utils.files import StrPath, check_path_permission
from forgedeploy.utils.validation import make_unknown_name_error, validate_range

if TYPE_CHECKING:
    from forgedeploy.models.checkpoint import Checkpoint


STARTER_FILE = Path(__file__).parent / "starter" / "starter.safetensors"


def resolve_model_path(model: StrPath) -> Path:
    """Return the checkpoint file or bundle directory for `model`. A run directory resolves to its best checkpoint."""
    if not (path := check_path_permission(model)).exists():
        if str(model) == STARTER_NAME:
            return STARTER_FILE
        raise ArtefactError(
            f"{path} does not exist. Pass a bundle directory, a checkpoint, a run directory or `{STARTER_NAME}`."
        )
    if not path.is_dir() or check_path_permission(path / MANIFEST).exists():
        return path
    if not (path / BEST_CHECKPOINT_NAME).is_file():
        raise ArtefactError(
            f"{path} has no {MANIFEST} and no {BEST_CHECKPOINT_NAME}. "
            "Pass a directory that `forgedeploy build` or `train` wrote."
        )
    return path / BEST_CHECKPOINT_NAME


def _read_checkpoint_file(model: StrPath) -> CheckpointFile:
    if (path := resolve_model_path(model)).is_dir():
        raise UsageError(f"{path} is a bundle, but this command needs a checkpoint. Pass its source checkpoint.")
    if not is_installed("torch"):
        raise ArtefactError(
            f"{model} is a checkpoint, which needs torch. Pass a bundle directory, or pip install torch."
        )
    return CheckpointFile.read(path)


def open_checkpoint(model: StrPath) -> "Checkpoint":
    """Load the checkpoint that `model` resolves to. Raise `UsageError` if it is a bundle."""
    checkpoint_file = _read_checkpoint_file(model)
    from forgedeploy.models.checkpoint import Checkpoint

    return Checkpoint.from_file(checkpoint_file)


def open_bundle(model: StrPath) -> Bundle:
    """Open the bundle that `model` resolves to. Raise `UsageError` if it is a checkpoint."""
    if not (path := resolve_model_path(model)).is_dir():
        raise UsageError(f"{path} is not a bundle. Create one with `forgedeploy build`.")
    return Bundle.open(path)


def open_model(model: StrPath) -> Bundle | CheckpointFile:
    """Open `model` as a bundle or a checkpoint file. Both have `card`, `identity`, `lineage` and `version`."""
    return open_bundle(model) if resolve_model_path(model).is_dir() else _read_checkpoint_file(model)


def find_run_checkpoints() -> list[Path]:
    """Return the best checkpoint of each run under ./runs, newest first."""
    return sorted(Path("runs").rglob(BEST_CHECKPOINT_NAME), key=lambda path: -path.stat().st_mtime)


def check_device(device: int) -> int:
    """Validate and return the GPU index `device`. 0 is always valid, because it is also the default without a GPU."""
    if validate_range("device", device, 0, 1023, integer=True) and device >= len(hardware.list_gpus()):
        raise UsageError(f"There is no GPU {device}. `forgedeploy doctor` lists the available GPUs.")
    return device


def load(model: StrPath = STARTER_NAME, backend: str | None = None, device: int = 0) -> Localizer:
    """Return a `Localizer` for `model` on `backend`, by default the fastest available. `device` is the GPU index."""
    check_device(device)
    return create_localizer(open_model(model), backend, device)


def create_localizer(model: Bundle | CheckpointFile, backend: str | None = None, device: int = 0) -> Localizer:
    """Return a `Localizer` for the open `model`. A `backend` of None or "auto" selects the fastest available."""
    if (backend := None if backend == "auto" else backend) and backend not in BACKENDS:
        raise make_unknown_name_error("backend", backend, BACKENDS)
    if isinstance(model, Bundle):
        if backend and BACKENDS[backend].needs_checkpoint:
            bundle_backends = ", ".join(
                name for name, registration in BACKENDS.items() if not registration.needs_checkpoint
            )
            raise UsageError(f"Backend {backend} needs a checkpoint. Pass one, or choose from: {bundle_backends}.")
        load_options = LoadOptions(model, device)
    else:
        load_options = LoadOptions((lazy_bundle := LazyBundle(model)).create_bundle(), device, lazy_bundle.load_network)
    return Localizer(open_backend(load_options, backend), model.card, model.identity, model.lineage)
