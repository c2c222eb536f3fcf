import numpy as np
import pytest
import torch

from forgedeploy.errors import UsageError
from forgedeploy.runtime.score import compute_image_score
from forgedeploy.training.losses import compute_total_loss
from forgedeploy.training.recipe import Recipe, load_recipe
from forgedeploy.training.train_step import get_lr_multiplier


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("learnig_rate = 0.1", "Did you mean 'learning_rate'"),
        ('[architecture]\nfiltr = "srm"', "Did you mean 'filter'"),
        ('[architecture]\nfilter = "gausian"', "Did you mean 'gaussian'"),
        ('base = "smal-data"', "Did you mean 'small-data'"),
        ('base = "custom.toml"', "chain is circular"),
        ('epochs = "3"', "an integer"),
        ("epochs = true", "an integer"),
        ("epochs = 3.0", "epochs is 3.0, but it must be an integer"),
        ('turns = "no"', "turns is 'no', but it must be true or false"),
        ("architecture = 1", "architecture is 1, but it must be a table"),
        ('scaling = "aera"', "Unknown scaling 'aera'. Did you mean 'area'"),
        ('[rate_factors]\nhead = "5"', "rate_factors.head is '5', but it must be a number"),
        ("[architecture]\nheads = [3, 6.5]", r"heads is \[3, 6.5\], but it must be a list of integers"),
        ("large_images = 30", "large_images is a fraction"),
        ("", "sets no keys"),
        ("learning_rate = nan", "finite"),
        ("learning_rate = 0,1", "not valid TOML"),
        (f"seed = {2**64}", "below 2"),
        (f"batch_size = {2**40}", "from 0 to"),
        ("[architecture]\ncutoff = nan", "from 0 to"),
        ("[architecture]\ndrop_path = 7", "from 0 to"),
        pytest.param("a = " + "[" * 5000 + "]" * 5000, "nested too deeply", id="nested lists"),
        pytest.param("[architecture" + ".a" * 500 + "]", "nested too deeply", id="nested tables"),
        ("validation = 20", "must be below 1.0, got 20"),
    ],
)
def test_invalid_recipe_raises_descriptive_error(tmp_path, text, message):
    (tmp_path / "custom.toml").write_text(text)
    with pytest.raises(UsageError, match=message):
        load_recipe("dfst-unet", tmp_path / "custom.toml")


def test_recipe_with_bom_and_crlf_inherits_from_base(tmp_path):
    (tmp_path / "r.toml").write_bytes(
        '\ufeffbase = "small-data"\r\nclip = 2\r\n[architecture]\r\nfilter = "srm"\r\n'.encode()
    )
    recipe = load_recipe("dfst-unet", tmp_path / "r.toml", epochs=3, seed=None)
    assert (recipe.clip, recipe.epochs, recipe.weight_decay) == (2, 3, 0.05)
    assert recipe.architecture["filter"] == "srm" and "training_keys" in recipe.architecture


def test_small_data_uses_starter_weights_only_if_compatible():
    swin_weights = load_recipe("dfst-unet").pretrained
    override_sets = [{}, {"architecture": {"filter": "srm"}}, {"scaling": "area"}, {"pretrained": "none"}]
    pretrained_names = [load_recipe("dfst-unet", "small-data", **overrides).pretrained for overrides in override_sets]
    assert (
        pretrained_names == ["starter", swin_weights, swin_weights, "none"]
        and load_recipe("dfst-unet-small", "small-data").pretrained == "none"
    )


def test_paper_recipes_match_reference_losses():
    torch.manual_seed(0)
    logits, target = torch.randn(1, 1, 9, 9).double(), (torch.rand(1, 1, 9, 9) < 0.3).double()
    p, g = logits.sigmoid().numpy(), target.numpy()
    dice = 1 - 2 * (p * g).sum() / (p.sum() + g.sum() + 1e-6)
    bce = -(g * np.log(p) + (1 - g) * np.log(1 - p)).mean()
    focal = (-0.73 * g * (1 - p) ** 2 * np.log(p) - (1 - g) * p**2 * np.log(1 - p)).mean()
    assert compute_total_loss(
        logits, target, torch.ones(len(target), dtype=bool), load_recipe("dfst-unet")
    ) == pytest.approx(0.9 * bce + 0.1 * dice)
    assert compute_total_loss(
        logits, target, torch.ones(len(target), dtype=bool), load_recipe("fltnet")
    ) == pytest.approx(dice + focal)


def test_edge_loss_is_cross_entropy_within_three_pixels_of_boundary():
    torch.manual_seed(0)
    logits, target, band = (
        torch.randn(2, 1, 30, 30).double(),
        torch.zeros(2, 1, 30, 30).double(),
        np.zeros((30, 30), bool),
    )
    target[0, 0, 10:20, 10:20] = 1
    band[7:23, 7:23], band[13:17, 13:17] = True, False
    p, g = logits[0, 0].sigmoid().numpy(), target[0, 0].numpy()
    cross_entropy = -(g * np.log(p) + (1 - g) * np.log(1 - p))
    assert compute_total_loss(logits, target, torch.ones(len(target), dtype=bool), Recipe(edge=3.0)) == pytest.approx(
        3 * cross_entropy[band].mean() / 2
    )  # The second image is authentic and contributes 0.


def test_learning_rate_schedule_matches_paper():
    recipe = load_recipe("dfst-unet")
    rates = [recipe.learning_rate * get_lr_multiplier(recipe, step, 1000, 10) for step in range(1000)]
    assert (rates[24], rates[49], rates[-1]) == pytest.approx((1.25e-4 / 2, 1.25e-4, 1.25e-7))
    assert get_lr_multiplier(recipe, 2, 30, 10) == 1  # Warm-up is limited to a tenth of the steps.


def test_image_loss_is_cross_entropy_of_image_score():
    torch.manual_seed(0)
    logits, target = 3 * torch.randn(2, 1, 30, 30).double(), torch.zeros(2, 1, 30, 30).double()
    target[0, 0, 3, 4] = 1
    forged_score, authentic_score = (
        compute_image_score(image_logits[0].sigmoid().numpy(), "logits") for image_logits in logits
    )
    loss = compute_total_loss(logits, target, torch.ones(2, dtype=bool), Recipe(image=2.0))
    assert loss == pytest.approx(-np.log(forged_score) - np.log(1 - authentic_score))
