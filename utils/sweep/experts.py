"""
Checks a mixture of experts against its router's choice, which a comparison of the model with itself cannot do.

Changing an expert must change a layer's output for the tokens that chose this expert, and for no others.
"""

import copy
import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from transformers.placement.blocks import ancestry

from .inputs import loss_inputs


ROUTER_NAMES = ("router", "gate")
EXPERT_COUNT_NAMES = ("num_experts", "num_local_experts", "n_routed_experts")
# For routers that return a score for every expert, and no indices: how many experts a token takes
CHOICES_PER_TOKEN = {"nllb-moe": 2, "switch_transformers": 1}
CHOICE_COUNT_NAMES = ("num_experts_per_tok", "moe_topk", "moe_top_k", "top_k_experts")
# The sweep builds these without experts, though their files define some.
BUILT_DENSE = {"gemma4_text"}


@dataclass
class Mixture:
    """A router, and the modules that hold the weights of its experts."""

    name: str
    router: nn.Module
    holders: list[nn.Module]

    @property
    def size(self) -> int:
        holder = self.holders[0]
        return next(getattr(holder, name) for name in EXPERT_COUNT_NAMES if hasattr(holder, name))

    def weights_of(self, expert: int) -> Iterator[Tensor]:
        for holder in self.holders:
            if isinstance(holder, nn.ModuleDict):
                yield from holder[f"expert_{expert}"].parameters()
            else:
                stacked = (weight for weight in holder.parameters() if weight.ndim > 1)
                yield from (weight.view(self.size, -1)[expert] for weight in stacked)


@dataclass
class Call:
    """The first call of the innermost module that runs a mixture, with what its router returned in it."""

    module: nn.Module
    args: tuple
    kwargs: dict[str, Any]
    routing: list[Tensor] = field(default_factory=list)

    def repeat(self) -> Tensor:
        output = self.module(*copy.deepcopy(self.args), **copy.deepcopy(self.kwargs))
        return _tensors_in(output)[0]


def mixtures_in(model: nn.Module) -> list[Mixture]:
    found = []
    for name, module in model.named_modules():
        children = dict(module.named_children())
        routers = [children[each] for each in ROUTER_NAMES if each in children]
        holders = [child for each, child in children.items() if _holds_experts(each, child)]
        if routers and holders:
            found.append(Mixture(name, routers[0], holders))
    return found


def is_mixture(model: Any) -> bool:
    """Also if only its file has experts, so that a tiny model which has lost them does not pass unchecked."""
    defines_experts = any(name.endswith("Experts") for name in vars(inspect.getmodule(model)))
    return bool(mixtures_in(model)) or (defines_experts and model.config.model_type not in BUILT_DENSE)


@torch.no_grad()
def check_experts(model: Any, inputs: dict[str, Any]) -> None:
    """Fails with the name of the first expert that does not act on exactly the tokens that chose it."""
    inputs = loss_inputs(model, inputs) | {"use_cache": False}
    logits = model(**inputs).logits
    calls = [(mixture, _first_call(model, inputs, mixture)) for mixture in mixtures_in(model)]
    ran = [(mixture, call) for mixture, call in calls if call is not None]
    assert ran, "no mixture of experts ran"

    for mixture, call in ran:
        chosen, before = _choices(model, mixture, call.routing), call.repeat()
        assert not chosen.all(), f"each token takes all experts of {mixture.name}, so none can be left out"
        for expert in range(mixture.size):
            with _changed(mixture, [expert]):
                affected = (call.repeat() != before).reshape(len(chosen), -1).any(dim=1)
            assert torch.equal(affected, chosen[:, expert]), (
                f"expert {expert} of {mixture.name} was chosen by tokens {_positions(chosen[:, expert])}, "
                f"and acts on {_positions(affected)}"
            )
        with _changed(mixture, list(range(mixture.size))):
            assert not torch.equal(model(**inputs).logits, logits), f"the logits do not depend on {mixture.name}"


def _holds_experts(name: str, module: nn.Module) -> bool:
    return "shared" not in name and (name == "experts" or type(module).__name__.endswith("Experts"))


def _first_call(model: nn.Module, inputs: dict[str, Any], mixture: Mixture) -> Call | None:
    """None if these inputs do not reach the mixture."""
    begun: list[Call] = []
    routed: list[Call] = []

    def begin(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        begun.append(Call(module, copy.deepcopy(args), copy.deepcopy(kwargs)))

    def route(_: nn.Module, __: Any, output: Any) -> None:
        if not routed:
            begun[-1].routing += [tensor.clone() for tensor in _tensors_in(output)]

    def finish(*_: Any) -> None:
        routed.append(begun[-1])

    with ExitStack() as hooks:
        # The module that holds the router may be used through other methods than `forward`. Its parent then counts.
        for name in list(ancestry(mixture.name))[:2]:
            hooks.enter_context(model.get_submodule(name).register_forward_pre_hook(begin, with_kwargs=True))
        for module in mixture.router.modules():
            hooks.enter_context(module.register_forward_hook(route))
        hooks.enter_context(mixture.router.register_forward_hook(finish))
        model(**inputs)
    return routed[0] if routed else None


def _choices(model: Any, mixture: Mixture, routing: list[Tensor]) -> Tensor:
    """`[tokens, experts]`: whether a token chose an expert, by the router's indices or else its best scores."""
    rows = [tensor.flatten(0, -2) for tensor in routing if tensor.ndim > 1]
    indices = next((each for each in rows if each.dtype == torch.long and each.shape[1] < mixture.size), None)
    if indices is None:
        scores = next(each for each in rows if each.is_floating_point() and each.shape[1] == mixture.size)
        indices = scores.topk(_choices_per_token(model.config)).indices
    return (indices[..., None] == torch.arange(mixture.size)).any(dim=1)


def _choices_per_token(config: Any) -> int:
    config = config.get_text_config(decoder=True)
    if config.model_type in CHOICES_PER_TOKEN:
        return CHOICES_PER_TOKEN[config.model_type]
    config = getattr(config, "ffn_config", config)
    return next(getattr(config, name) for name in CHOICE_COUNT_NAMES if hasattr(config, name))


@contextmanager
def _changed(mixture: Mixture, experts: list[int]) -> Iterator[None]:
    weights = [weight for expert in experts for weight in mixture.weights_of(expert)]
    originals = [weight.clone() for weight in weights]
    generator = torch.Generator().manual_seed(0)
    for weight in weights:
        weight.add_(torch.randn(weight.shape, generator=generator))
    try:
        yield
    finally:
        for weight, original in zip(weights, originals):
            weight.copy_(original)


def _tensors_in(output: Any) -> list[Tensor]:
    return [each for each in (output if isinstance(output, tuple) else [output]) if isinstance(each, Tensor)]


def _positions(flags: Tensor) -> list[int]:
    return flags.nonzero().flatten().tolist()
