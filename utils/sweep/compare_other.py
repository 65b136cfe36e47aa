"""Uses one of the other models by its recipe: with no map on one GPU for reference, then under each placement."""

import tempfile
from typing import Any

import torch

import transformers

from .compare import Result, _load, _tour, attempt
from .entries import Entry
from .inner_methods import tensors_of
from .other_models import RECIPES, Recipe
from .placements import INPUT_DEVICES, PLACEMENTS
from .tiny_configs import tiny_model


KIND = "other"


def other_entries() -> list[Entry]:
    return [Entry(KIND, model_type, recipe.class_name) for model_type, recipe in RECIPES.items()]


def compare_other(entry: Entry, placements: list[str]) -> Result:
    result, recipe = Result(entry.name), RECIPES[entry.model_type]
    with tempfile.TemporaryDirectory() as folder:
        built, result.unbuilt = attempt(_build, entry, recipe, folder)
        if result.unbuilt:
            return result
        reference, expected = built
        for placement in filter(lambda name: PLACEMENTS[name](reference), placements):
            _, fault = attempt(_check, recipe, reference, folder, placement, expected)
            result.faults[placement] = {"methods": fault}
    return result


def _build(entry: Entry, recipe: Recipe, folder: str) -> tuple[Any, list[torch.Tensor]]:
    config_class = getattr(transformers, recipe.class_name).config_class
    model = tiny_model(entry, config_class(**recipe.settings) if recipe.settings else None)
    for name, buffer in model.named_buffers():
        if name.endswith(("codebook.embed", "codebook.embed_sum")):  # they start at zero, where all codes are alike
            buffer.normal_()
    model.save_pretrained(folder)
    if recipe.generation_config:
        model.generation_config = recipe.generation_config()
    return model, _use(recipe, _load(model, folder).to("cuda:0"), "cuda:0")


def _use(recipe: Recipe, model: Any, device: str) -> list[torch.Tensor]:
    torch.manual_seed(0)
    with torch.no_grad():
        return tensors_of(recipe.use(model, lambda tensor: tensor.to(device)))


def _check(recipe: Recipe, reference: Any, folder: str, placement: str, expected: list[torch.Tensor]) -> None:
    model = _load(reference, folder, **PLACEMENTS[placement](reference))
    if placement == "moved":
        _tour(model, reference)
    device = INPUT_DEVICES.get(placement, "cuda:0")
    if recipe.samples and device == "cpu":
        device = "cuda:3"
    actual = _use(recipe, model, device)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4, check_device=False)
    if strays := {str(tensor.device) for tensor in actual} - {device}:
        raise AssertionError(f"results are on {', '.join(sorted(strays))}, and the inputs on {device}")
