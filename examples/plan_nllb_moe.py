"""Plans NLLB-MoE-54B in 8 bits on four 40 GB GPUs, from its published sizes. Needs no GPU and no download."""

import tempfile
from contextlib import chdir

from transformers import BitsAndBytesConfig, NllbMoeConfig, plan_placement


STACK = {"layers": 24, "ffn_dim": 8192, "attention_heads": 16, "sparse_step": 4}

if __name__ == "__main__":
    sizes = {f"{side}_{name}": value for side in ("encoder", "decoder") for name, value in STACK.items()}
    config = NllbMoeConfig(vocab_size=256_206, d_model=2048, num_experts=128, **sizes)
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        config.save_pretrained("nllb-moe-54b")
        plan = plan_placement(
            "nllb-moe-54b",
            max_memory=dict.fromkeys(range(4), "40GB"),
            batch_size=8,
            max_length=512,
            dtype="float16",
            quantization_config=BitsAndBytesConfig(load_in_8bit=True),
        )
    print(plan)
