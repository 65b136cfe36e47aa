"""Run by `torchrun` on two ranks. Each compares its drafted tokens with those of plain decoding in one process."""

import sys
import time
from itertools import product

import torch.distributed as dist

from tests.placement_utils import assert_same_tokens, blurred, generate, tiny_inputs, tiny_model
from transformers import LlamaForCausalLM
from transformers.distributed import DistributedConfig


def load(folder, **parallelism):
    return LlamaForCausalLM.from_pretrained(folder, distributed_config=DistributedConfig(**parallelism))


def check(model, draft, inputs, expected, **options):
    for schedule, overlap in product(["constant", "heuristic_transient", "measured"], [False, True]):
        settings = {"num_assistant_tokens": 3, "num_assistant_tokens_schedule": schedule, "assistant_overlap": overlap}
        settings["assistant_confidence_threshold"] = 0.3 * (schedule == "constant")
        assert_same_tokens(generate(model, inputs, assistant_model=draft, **settings, **options), expected)


folder = sys.argv[1]
whole = tiny_model("llama", num_hidden_layers=2)
draft = blurred(whole, 0.04)
parallel = load(folder, tp_size=2)
rank = dist.get_rank()
# By their own clocks, the ranks would choose different lengths.
draft.register_forward_pre_hook(lambda *_: time.sleep(0.03 * rank))

for rows in (1, 3):
    inputs = tiny_inputs(whole, rows)
    check(parallel, draft, inputs, generate(whole, inputs, max_new_tokens=12), max_new_tokens=12)

# Sharded weights, and on each rank another text of another length.
inputs, options = tiny_inputs(whole, length=5 + rank), {"max_new_tokens": 4 + 8 * rank}
expected, sharded = generate(whole, inputs, **options), load(folder, fsdp_size=2)
for any_draft in (draft, load(folder, fsdp_size=2)):
    check(sharded, any_draft, inputs, expected, synced_gpus=True, **options)
assert_same_tokens(generate(sharded, inputs, prompt_lookup_num_tokens=2, synced_gpus=True, **options), expected)

dist.destroy_process_group()
print(f"rank {rank} agrees")
