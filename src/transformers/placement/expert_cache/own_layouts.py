"""The architectures that fuse their experts in ways of their own. The host waits for their routing."""

from typing import Any

import torch
from torch import Tensor, nn

from .base import Forward
from .fused import FusedCache
from .slots import Slots
from .stacked import StackedCache, view_of_rows


class DbrxCache(FusedCache):
    """Its matrices lie one below the other, in a child."""

    @staticmethod
    def weights_of(module: nn.Module) -> dict[str, Tensor]:
        return dict(module.named_parameters())


class _SortedTokensCache(StackedCache):
    """For a module that gets its tokens sorted by expert, and no ids."""

    def _view_of(self, slots: Slots, module: nn.Module, routed: Tensor) -> Any:
        weights = self.weights_of(module)
        routed = routed.to(slots.directory.device)
        slots.admit(weights, routed)
        return view_of_rows(module, slots.gathered(weights, routed), routed)


class Llama4Cache(_SortedTokensCache):
    """Each expert gets all tokens, with zeros for those that go elsewhere, and gives zeros for these."""

    def _run_on(self, slots: Slots, forward: Forward, module: nn.Module, /, *args: Tensor) -> Tensor:
        states = args[0].view(slots.experts, -1, args[0].shape[-1])
        routed = states.flatten(1).any(dim=1).nonzero().flatten()
        outputs = torch.zeros_like(states)
        if len(routed):
            own_outputs = forward(self._view_of(slots, module, routed), states[routed].flatten(0, 1))
            outputs = outputs.to(own_outputs.dtype).index_copy(0, routed, own_outputs.unflatten(0, (len(routed), -1)))
        return outputs.flatten(0, 1)


class JetMoeCache(_SortedTokensCache):
    """It is told how many tokens each expert has."""

    def _run_on(self, slots: Slots, forward: Forward, module: nn.Module, /, *args: Any) -> Tensor:
        states, sizes = args
        routed = [expert for expert, size in enumerate(sizes) if size]
        view = self._view_of(slots, module, torch.tensor(routed, device="cpu"))
        return forward(view, states, [sizes[expert] for expert in routed])


# By the name of a class. GGUF's experts are called as upstream's are, but not through its interface.
CACHES_BY_CLASS: dict[str, type[StackedCache]] = {
    "DbrxExperts": DbrxCache,
    "GgufExperts": FusedCache,
    "JetMoeParallelExperts": JetMoeCache,
    "Llama4TextExperts": Llama4Cache,
}
