"""
Measures the memory of real training steps, with none of the planner's code.

Simulated GPUs count what a forward pass allocates, but they see no operation of a backward pass. A dispatch mode sees
those too. So `PeakMeter` follows every storage, and takes its place from the simulator's mark where it has one.
"""

import gc
import weakref
from collections import Counter, deque

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


# The simulator marks a result when its function returns, which may be some operations later.
RECENT_RESULTS = 8
SCALAR_BYTES = 8


class _Block:
    """The memory of one storage."""

    def __init__(self, size, place):
        self.size = size
        self.place = place
        self.moved_to = None


class PeakMeter(TorchDispatchMode):
    """
    Gives the peak bytes on each GPU and on "cpu".

    What a backward pass allocates has no mark. It is taken to be on the GPU of the last marked tensor that the pass
    has read. A weight's gradient is beside the weight from when it is stored.
    """

    def __init__(self, model):
        super().__init__()
        self._events = []
        self._backward_place = "cpu"
        self._blocks = weakref.WeakKeyDictionary()
        self._recent = deque(maxlen=RECENT_RESULTS)
        scales = [getattr(getattr(weight, "quant_state", None), "absmax", None) for weight in model.parameters()]
        for storage in _storages([*model.parameters(), *model.buffers(), *scales]):
            self._add(storage, getattr(storage, "_gpu", "cpu"))
        for weight in model.parameters():
            if weight.requires_grad:
                weight.register_post_accumulate_grad_hook(self._store_gradient)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        for reference, block in self._recent:
            block.place = getattr(reference(), "_gpu", block.place)
        result = func(*args, **kwargs or {})
        place = self._place_beside(_storages([args, kwargs]))
        for storage in _storages(result):
            self._add(storage, place)
        return result

    def peaks(self):
        used = Counter()
        peaks = Counter()
        for block, sign in self._events:
            used[block.place] += sign * block.size
            peaks[block.place] = max(peaks[block.place], used[block.place])
        return peaks

    def _place_beside(self, inputs):
        is_backward = torch._C._current_graph_task_id() != -1
        if is_backward:
            marks = (storage._gpu for storage in inputs if hasattr(storage, "_gpu"))
            self._backward_place = next(marks, self._backward_place)
            return self._backward_place
        blocks = [self._blocks[storage] for storage in inputs if storage in self._blocks]
        return next((block.place for block in blocks if block.size > SCALAR_BYTES), "cpu")

    def _add(self, storage, place):
        if storage in self._blocks:
            return
        block = self._blocks[storage] = _Block(storage.nbytes(), place)
        self._recent.append((weakref.ref(storage), block))
        events = self._events
        events.append((block, 1))
        weakref.finalize(storage, lambda: events.append((block.moved_to or block, -1)))

    def _store_gradient(self, weight):
        storage = weight.grad.untyped_storage()
        block = self._blocks[storage]
        home = self._blocks[weight.untyped_storage()].place
        if block.place != home:
            block.moved_to = self._blocks[storage] = _Block(block.size, home)
            self._events += [(block.moved_to, 1), (block, -1)]


def _storages(values):
    tensors = [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]
    return [tensor.untyped_storage() for tensor in tensors if not tensor.is_meta]


def peaks_of_training(model, rows, length):
    """The peaks of two steps with AdamW. The second has the optimizer's state, and accumulates two batches."""
    ids = torch.randint(3, model.config.get_text_config().vocab_size - 1, (rows, length))
    mask = torch.ones_like(ids)
    mask[1:, -2:] = 0
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    # As torch chooses on real GPUs
    optimizer = torch.optim.AdamW(weights, lr=1e-6, foreach=all(weight.is_cuda for weight in weights))
    model.train()
    gc.collect()
    with PeakMeter(model) as meter:
        batch = {"input_ids": ids.to(model.device), "attention_mask": mask.to(model.device)}
        for batches in (1, 2):
            for _ in range(batches):
                outputs = model(**batch, labels=batch["input_ids"])
                outputs.loss.backward()
                del outputs
            optimizer.step()
            optimizer.zero_grad()
    return meter.peaks()
