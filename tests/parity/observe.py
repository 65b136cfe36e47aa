"""Prints, as JSON, all that a user can observe of calls that work on stock. Runs on two simulated GPUs."""

import importlib.util
import json
from dataclasses import asdict
from itertools import product
from pathlib import Path

from simulated_gpus import count_traffic
from tests.placement_utils import blurred, generate, on, placed, scratch_folder, tiny_inputs, tiny_model


OUTPUTS = {"return_dict_in_generate": True, "output_logits": True, "output_hidden_states": True, "max_new_tokens": 4}
MODES = {"greedy": {}, "sampling": {"do_sample": True, "repetition_penalty": 1.2}, "beams": {"num_beams": 2}}
CASES = [
    *product(["llama", "gpt2", "t5", "llava"], ["cpu"], ["cpu"]),
    *product(["llama", "gpt2", "t5", "llava"], ["cuda:0", "offloaded"], ["cuda:0"]),
    *product(["llama"], ["cuda:0", "offloaded", "disk"], ["cpu"]),
    *product(["llama", "mixtral"], ["split"], ["cpu", "cuda:0", "cuda:1"]),
]

seen = {"is ours": importlib.util.find_spec("transformers.placement") is not None}
for architecture, placement, device in CASES:
    model = placed(tiny_model(architecture), placement)
    inputs = on(device, tiny_inputs(model, batch_size=2))
    for mode, options in MODES.items():
        with count_traffic() as traffic:
            output = generate(model, inputs, **OUTPUTS, **options)
        hidden_states = output.get("hidden_states") or output.decoder_hidden_states
        tensors = [output.sequences, output.logits[-1], hidden_states[-1][-1]]
        seen[f"{architecture} {placement} {device} {mode}"] = {
            "traffic": asdict(traffic),
            "results": [(str(tensor.device), tensor.tolist()) for tensor in tensors],
        }
    folder = Path(scratch_folder())
    model.config.save_pretrained(folder)
    model.generation_config.save_pretrained(folder)
    seen[f"{architecture} {placement} configs"] = {path.name: path.read_text() for path in folder.glob("*config.json")}

model = tiny_model("llama")
draft = blurred(model, 0.1)
for seed, do_sample in product(range(4), [False, True]):
    # The changelog gives this setting for stock's seeded samples.
    drafting = {"assistant_model": draft} | ({"num_assistant_tokens_schedule": "constant"} if do_sample else {})
    output = generate(model, tiny_inputs(model), seed, **drafting, do_sample=do_sample, max_new_tokens=24)
    seen[f"draft {seed} {do_sample}"] = output.tolist()

print(json.dumps(seen))
