"""The calls that a plan leaves room for."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Training:
    """A step with AdamW."""

    kind: str  # "lora" trains the adapter, and "full" all weights
    gradient_checkpointing: bool = False


@dataclass(frozen=True)
class Workload:
    batch_size: int
    max_length: int
    num_beams: int = 1
    # The positions that get logits in one pass: more than one when a draft is verified.
    block: int = 1
    prefill_chunk_size: int | None = None
    on_gpu: bool = True
    # Whether steps are replayed as CUDA graphs, over a static cache
    is_replayed: bool = False
    # None when generating
    training: Training | None = None

    @property
    def rows(self) -> int:
        return self.batch_size * self.num_beams

    @property
    def for_draft(self) -> "Workload":
        """A draft reads the prompt in one pass."""
        return replace(self, prefill_chunk_size=None)
