"""Initialization of the checkpoint that a training run starts from."""

from dataclasses import replace

import torch

from forgedeploy.errors import UsageError
from forgedeploy.metadata import DataLineage, Scaling
from forgedeploy.models.checkpoint import Checkpoint
from forgedeploy.training.recipe import DEFAULT_SCALING, Recipe


def get_default_scaling(init_checkpoint: Checkpoint | None) -> Scaling:
    """Return the scaling of a new run that starts from `init_checkpoint`, if its recipe sets none.

    Only "area" is inherited, because the other methods produce nearly the same pixels as `DEFAULT_SCALING`.
    """
    return "area" if init_checkpoint and init_checkpoint.card.preprocessing.scaling == "area" else DEFAULT_SCALING


def create_initial_checkpoint(model: str, recipe: Recipe, init_checkpoint: Checkpoint | None) -> Checkpoint:
    """Return the initial checkpoint of the preset `model` for `recipe`.

    If `init_checkpoint` is not None, it provides the weights, the input normalization and the training lineage.
    """
    torch.manual_seed(recipe.seed)
    tiled, scaling = recipe.native_crops > 0, recipe.scaling or get_default_scaling(init_checkpoint)
    if init_checkpoint:
        if init_checkpoint.card.model != model:
            raise UsageError(
                f"--init is a {init_checkpoint.card.model} checkpoint, but --model is {model}. "
                f"Use --model {init_checkpoint.card.model}."
            )
        checkpoint = Checkpoint.create_untrained(
            model, tiled, **init_checkpoint.card.architecture | recipe.architecture
        )
        try:
            checkpoint.network.load_state_dict(init_checkpoint.network.state_dict())
        except RuntimeError:
            raise UsageError(
                "The recipe's architecture does not match --init. Remove its [architecture] keys."
            ) from None
        preprocessing = replace(
            init_checkpoint.card.preprocessing, size=checkpoint.card.preprocessing.size, tiled=tiled, scaling=scaling
        )
        metadata, lineage = (
            replace(checkpoint.card, preprocessing=preprocessing),
            DataLineage(init_checkpoint.lineage.trained, dhashes=init_checkpoint.lineage.dhashes),
        )
        return replace(checkpoint, card=metadata, lineage=lineage, identity=init_checkpoint.identity)
    if recipe.needs_checkpoint:
        raise UsageError("The recipe sets needs_checkpoint. Pass the checkpoint to fine-tune with --init.")
    checkpoint = Checkpoint.create_untrained(model, tiled, **recipe.architecture)
    if recipe.pretrained != "none":
        checkpoint.network.load_pretrained(recipe.pretrained)
    state_dict = checkpoint.network.state_dict()
    if "detail.down.0.proj.weight" in state_dict:
        state_dict["detail.down.0.proj.weight"] *= recipe.detail_gain
    if "head.bias" in state_dict:
        state_dict["head.bias"] -= recipe.doubt
    return replace(
        checkpoint,
        card=replace(checkpoint.card, preprocessing=replace(checkpoint.card.preprocessing, scaling=scaling)),
    )
