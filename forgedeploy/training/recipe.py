"""Training configuration, loaded from TOML recipe files. docs/training.md documents each key."""

import math
import tomllib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from forgedeploy import models
from forgedeploy.errors import UsageError
from forgedeploy.metadata import STARTER_NAME, Scaling
from forgedeploy.utils.files import StrPath, check_nesting_depth, check_path_permission
from forgedeploy.utils.validation import MAX_INTEGER, apply_overrides, make_unknown_name_error, validate_range

DEFAULT_SCALING: Scaling = "full"
"""The scaling of a new run whose recipe does not set `scaling`."""

_BUILTIN_DIRECTORY = Path(__file__).parent / "recipes"
_MAX_FILE_BYTES = 1 << 20
_MAX_INHERITANCE_DEPTH = 10
_TRAINING_ONLY_KEYS = {"drop_path", "training_keys"}
_FRACTION_KEYS = (
    "authentic",
    "originals",
    "varied",
    "benign_edits",
    "large_images",
    "native_crops",
    "final_rate",
    "average",
)
_MAX_VALUES = {"batch_size": 65_536, "accumulate": 65_536, "synthetic": 1000, "warmup_epochs": 10**6, "minutes": 10**6}


@dataclass(frozen=True)
class Recipe:
    """The hyperparameters of a training run. The field names are the keys of a recipe file."""

    architecture: dict[str, Any] = field(default_factory=dict)
    pretrained: str = "none"
    needs_checkpoint: bool = False
    detail_gain: float = 1.0
    doubt: float = 0.0
    scaling: Scaling | None = None
    """None selects the scaling of the run being resumed, "area" after an "area" checkpoint, or `DEFAULT_SCALING`."""
    stored: Literal["fp32", "fp16"] = "fp32"

    validation: float = 0.1
    test: float = 0.0
    authentic: float = 1.0
    synthetic: float = 0.0
    originals: float = 0.0
    varied: float = 0.0
    benign_edits: float = 0.0
    large_images: float = 0.0
    objects: str = "none"
    native_crops: float = 0.0
    turns: bool = True
    origin: str = ""
    false_alarm_rate: float = 0.05

    bce: float = 0.0
    dice: float = 0.0
    focal: float = 0.0
    edge: float = 0.0
    image: float = 0.0
    forged_weight: float = 1.0

    epochs: int = 100
    max_steps: int = 0
    minutes: float = 0.0
    batch_size: int = 8
    accumulate: int = 0
    learning_rate: float = 1e-3
    final_rate: float = 1.0
    warmup_epochs: float = 0.0
    rate_factors: dict[str, float] = field(default_factory=dict)
    weight_decay: float = 0.0
    clip: float = 0.0
    average: float = 0.0
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    validations: int = 0
    seed: int = 0

    def __post_init__(self) -> None:
        for key, value in (vars(self) | self.rate_factors).items():
            if isinstance(value, int | float) and not 0 <= value < math.inf:
                raise UsageError(f"{key} must be a finite, non-negative number, got {value}.")
            if isinstance(value, int) and value > MAX_INTEGER:
                raise UsageError(f"{key} must be below 2^63, got {value}.")
        for key in ("epochs", "batch_size", "learning_rate", "validation"):
            if not getattr(self, key):
                raise UsageError(f"{key} must be greater than 0, got {getattr(self, key)}.")
        for key in _FRACTION_KEYS:
            if getattr(self, key) > 1:
                raise UsageError(f"{key} is a fraction and must be at most 1, got {getattr(self, key)}.")
        for key, maximum in _MAX_VALUES.items():
            validate_range(key, getattr(self, key), 0, maximum)
        if self.validation + self.test >= 1:
            raise UsageError(f"validation + test must be below 1.0, got {self.validation} + {self.test}.")


def _get_recipe_directory(model: str) -> Path:
    directory = _BUILTIN_DIRECTORY / models.get_network_class(model).get_family_name()
    return directory if directory.is_dir() else _BUILTIN_DIRECTORY / "other"


def list_builtin_recipes(model: str) -> list[str]:
    """Return the sorted names of the built-in recipes for `model`."""
    return sorted(path.stem for path in _get_recipe_directory(model).glob("*.toml"))


def _read_recipe_file(model: str, name: str, base_directory: Path, depth: int = 0) -> dict[str, Any]:
    """Return the values of the recipe `name`, merged over those of its `base` recipe.

    `name` is a built-in recipe or a path relative to `base_directory`. `depth` is the current inheritance depth.
    """
    path = (
        _get_recipe_directory(model) / f"{name}.toml" if name in list_builtin_recipes(model) else base_directory / name
    )
    if not check_path_permission(path).is_file():
        raise make_unknown_name_error("recipe name or file", name, list_builtin_recipes(model))
    if path.stat().st_size > _MAX_FILE_BYTES or depth > _MAX_INHERITANCE_DEPTH:
        raise UsageError(
            f"{path} exceeds 1 MiB, or its `base` chain is circular or deeper than {_MAX_INHERITANCE_DEPTH} levels. "
            "Pass a valid recipe TOML file."
        )
    try:
        values = check_nesting_depth(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except RecursionError:
        raise UsageError(f"{path} is nested too deeply. A recipe contains only scalar keys and two tables.") from None
    except ValueError as error:
        raise UsageError(f"{path} is not valid TOML in UTF-8: {error}. Correct it and save it as UTF-8.") from None
    if not values:
        raise UsageError(f"{path} sets no keys. Add some, or pass a built-in recipe such as `paper`.")
    if path == _get_recipe_directory(model) / "paper.toml":
        return dict(values)
    base = _read_recipe_file(model, str(values.pop("base", "paper")), path.parent, depth + 1)
    merged_tables = {
        key: base[key] | value
        for key, value in values.items()
        if isinstance(value, dict) and isinstance(base.get(key), dict)
    }
    return base | values | merged_tables


def load_recipe(model: str, name: StrPath = "paper", **overrides: Any) -> Recipe:
    """Load the built-in recipe or TOML file `name` for `model`, and apply the `overrides` that are not None."""
    values = _read_recipe_file(model, str(name), Path())
    if model.endswith("-small"):  # No pretrained weights match the shapes of the small presets.
        values["pretrained"] = "none"
    recipe = apply_overrides(
        Recipe(), values | {key: value for key, value in overrides.items() if value is not None}, "recipe key"
    )
    if not recipe.bce + recipe.dice + recipe.focal + recipe.edge:
        raise UsageError("The recipe has no loss: bce, dice, focal and edge are all 0. Set at least one above 0.")
    models.configure(model, **recipe.architecture)
    if recipe.pretrained == STARTER_NAME and (
        recipe.architecture.keys() - _TRAINING_ONLY_KEYS or recipe.scaling == "area"
    ):
        # The starter's weights are incompatible with this architecture or scaling.
        return replace(recipe, pretrained=load_recipe(model).pretrained)
    return recipe
