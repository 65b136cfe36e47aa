"""
Small mixtures of experts that any release of transformers builds alike, and what release 4.46.3 computes with them.

To record the fixture again, run this file where `transformers==4.46.3` is installed.
"""

import json
import random
from pathlib import Path

import torch

import transformers


RELEASE = "4.46.3"
FIXTURE = Path(__file__).parents[1] / "fixtures" / "logits_of_4_46_3.json"
TOKENS = {"vocab_size": 12, "pad_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 2, "d_model": 16}
NLLB = TOKENS | {"num_experts": 8, "encoder_layers": 2, "decoder_layers": 2}
NLLB |= {"encoder_sparse_step": 1, "decoder_sparse_step": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
NLLB |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
SWITCH = TOKENS | {"num_experts": 4, "num_layers": 4, "num_decoder_layers": 4, "d_kv": 8, "d_ff": 8, "num_heads": 2}
SWITCH |= {"num_sparse_encoder_layers": 2, "num_sparse_decoder_layers": 2}
MODELS = {
    "nllb": ("NllbMoe", NLLB),
    "nllb_full_experts": ("NllbMoe", NLLB | {"moe_eval_capacity_token_fraction": 0.2}),
    "nllb_by_priority": (
        "NllbMoe",
        NLLB | {"moe_eval_capacity_token_fraction": 0.2, "batch_prioritized_routing": True},
    ),
    "nllb_routing_pads": ("NllbMoe", NLLB | {"router_ignore_padding_tokens": True}),
    "switch": ("SwitchTransformers", SWITCH),
    "switch_full_experts": ("SwitchTransformers", SWITCH | {"expert_capacity": 1}),
}
PADDINGS = ("unpadded", "padded", "boolean")


def reference_model(name):
    """Each weight is drawn from a generator that its name seeds."""
    family, settings = MODELS[name]
    config = getattr(transformers, f"{family}Config")(**settings)
    model = getattr(transformers, f"{family}ForConditionalGeneration")(config).eval()
    for weight_name, weight in model.named_parameters():
        generator = random.Random(weight_name)
        values = torch.tensor([generator.random() - 0.5 for _ in range(weight.numel())]).view_as(weight)
        weight.data.copy_(values + 1 if "norm.weight" in weight_name else values)
    return model


def reference_inputs(padding):
    ids = torch.tensor([[5, 6, 7, 8, 9, 2], [9, 3, 11, 4, 10, 2]])
    decoder_ids = torch.tensor([[2, 7, 4, 9], [2, 3, 8, 5]])
    if padding == "unpadded":
        return {"input_ids": ids, "decoder_input_ids": decoder_ids}
    ids[1, 3:], decoder_ids[0, 2:] = 1, 1
    dtype = torch.bool if padding == "boolean" else torch.long
    masks = {"attention_mask": ids.ne(1).to(dtype), "decoder_attention_mask": decoder_ids.ne(1).to(dtype)}
    return {"input_ids": ids, "decoder_input_ids": decoder_ids, **masks}


def recorded_logits(name, padding):
    return torch.tensor(json.loads(FIXTURE.read_text())[f"{name} {padding}"]).view(2, 4, -1)


def record():
    assert transformers.__version__ == RELEASE, f"this is transformers {transformers.__version__}"
    lines = []
    for name in MODELS:
        for padding in PADDINGS:
            logits = reference_model(name)(**reference_inputs(padding)).logits.flatten().tolist()
            lines.append(f'"{name} {padding}": {[round(logit, 6) for logit in logits]}')
    FIXTURE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record()
