"""The memory that lies beside a weight because it is trained, or because a LoRA is merged into it for each pass."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace


# AdamW's running mean of the gradient, and that of its square
STATE_COPIES = 2
# A step that takes one weight at a time holds two temporaries of that weight, and one of the weight before it.
TEMPORARY_COPIES = 3
# For the batch, and the small tensors of a step
MARGIN = 1.05


@dataclass(frozen=True)
class Updates:
    """Sizes are in bytes, by the name of the weight."""

    # The weights that get a gradient. There are none in a plan for generating.
    trained: Mapping[str, int]
    # Fused experts with a LoRA, which PEFT adds to a copy of them in each pass
    merged: Mapping[str, int]
    # Whether those copies stay until the backward pass
    keeps_merged: bool

    @property
    def when_offloaded(self) -> "Updates":
        """The backward pass fetches from the merged copy of an offloaded weight, so checkpointing does not free it."""
        return replace(self, keeps_merged=bool(self.trained))

    def gradients(self, names: Iterable[str]) -> int:
        return sum(self.trained.get(name, 0) for name in names)

    def kept_copies(self, names: Iterable[str]) -> int:
        return sum(self.merged.get(name, 0) for name in names) if self.keeps_merged else 0

    def beside(self, names: Iterable[str]) -> int:
        """All that stays beside these weights: gradients, the optimizer's state and merged copies."""
        names = list(names)
        return (1 + STATE_COPIES) * self.gradients(names) + self.kept_copies(names)

    def largest(self, names: Iterable[str]) -> int:
        """The largest of these weights of which temporaries are made."""
        return max((self.trained.get(name) or self.merged.get(name, 0) for name in names), default=0)


def step_room(trained: int, largest: int) -> int:
    """
    The temporaries on a device that has `trained` bytes of such weights, of which one has `largest`.

    AdamW takes all weights at once if all are on GPUs, and otherwise one at a time.
    """
    return int(max(trained, TEMPORARY_COPIES * largest) * MARGIN)
