"""A plan for training against the peaks of real steps on simulated GPUs."""

from itertools import product

import peft
import pytest
import torch

import simulated_gpus
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, plan_placement

from ..placement_utils import COMMON, build, scratch_folder, tiny_model
from .step_memory import PeakMeter, peaks_of_training
from .test_planner import saved


pytestmark = pytest.mark.skipif(not simulated_gpus.is_installed(), reason="reads the marks of simulated GPUs")
PLENTY = 10**12
ROWS = 2
LENGTH = 64
SIZES = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 4, "vocab_size": 512}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.02}
WHOLE = {"": 0}
SPLIT = {"": 0, "model.layers.2": 1, "model.layers.3": 1, "model.norm": 1, "lm_head": 1}
OFFLOADED = {"": 0, "model.embed_tokens": "cpu", "model.layers.1": "cpu", "model.layers.2": "cpu"}
EXPERTS_IN_RAM = {"": 0, "*.experts": "cpu"}
NF4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype="bfloat16")
# The kind of model, what is trained, the map and the quantization
CASES = {
    "dense": ("llama", "full", WHOLE, None),
    "dense lora": ("llama", "lora", WHOLE, None),
    "mixture": ("mixtral", "full", WHOLE, None),
    "mixture lora": ("mixtral", "lora", WHOLE, None),
    "split": ("llama", "full", SPLIT, None),
    "split lora": ("llama", "lora", SPLIT, None),
    "offloaded": ("llama", "full", OFFLOADED, None),
    "offloaded lora": ("llama", "lora", OFFLOADED, None),
    "offloaded experts": ("mixtral", "full", EXPERTS_IN_RAM, None),
    "offloaded experts lora": ("mixtral", "lora", EXPERTS_IN_RAM, None),
    "nf4 lora": ("llama", "lora", WHOLE, NF4),
    "offloaded nf4 lora": ("llama", "lora", OFFLOADED, NF4),
    "cpu": ("llama", "full", {"": "cpu"}, None),
}
# Each with whether it is checkpointed
ALWAYS_RUN = [
    ("dense", False),
    ("mixture", True),
    ("split lora", False),
    ("offloaded", True),
    ("offloaded experts lora", True),
    ("offloaded nf4 lora", False),
]
OTHER_FAMILIES = "Qwen3 Gemma2 Phi3 Phi Olmo2 Cohere Starcoder2 GPTNeoX Bloom Qwen3Moe GraniteMoe GptOss".split()


def plan_for(folder, training, checkpointing, max_memory=None, length=LENGTH, **options):
    max_memory = max_memory or dict.fromkeys([0, 1, "cpu"], PLENTY)
    options |= {"training": training, "gradient_checkpointing": checkpointing, "dtype": "bfloat16"}
    return plan_placement(folder, None, max_memory, ROWS, length, **options)


def peaks_under(plan, folder, quantization_config=None):
    """Trains as the plan says, and as a user would. Simulated GPUs run out of memory beyond the plan's bytes."""
    figures = plan.to_dict()
    with simulated_gpus.free_memory({gpu: size for gpu, size in planned(plan).items() if isinstance(gpu, int)}):
        model = AutoModelForCausalLM.from_pretrained(
            folder,
            device_map=plan,
            dtype="bfloat16",
            quantization_config=quantization_config,
            offload_folder=scratch_folder(),
        )
        if figures["gradient_checkpointing"]:
            model.activation_checkpointing_enable()
        if figures["training"] == "lora":
            model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
        return peaks_of_training(model, ROWS, figures["max_length"])


def planned(plan):
    """The bytes on each device that the plan uses."""
    return {row["device"]: row["budget"] - row["free"] for row in plan.to_dict()["devices"] if row["weights"]}


def assert_close_above(plan, peaks, most):
    ratios = {device: size / peaks[device] for device, size in planned(plan).items()}
    assert 1 <= min(ratios.values()) and max(ratios.values()) <= most, ratios


@pytest.mark.parametrize(
    ("case", "checkpointing"),
    [
        pytest.param(*pair, marks=() if pair in ALWAYS_RUN else pytest.mark.long)
        for pair in product(CASES, [False, True])
    ],
)
def test_a_step_fits_with_little_to_spare(case, checkpointing):
    kind, training, device_map, quantization = CASES[case]
    folder = saved(tiny_model(kind, **SIZES))
    plan = plan_for(folder, training, checkpointing, device_map=device_map, quantization_config=quantization)
    assert_close_above(plan, peaks_under(plan, folder, quantization), most=1.5 if checkpointing else 1.25)


def test_the_optimizer_makes_the_peak_of_a_short_batch():
    folder = saved(tiny_model("llama", **SIZES))
    plan = plan_for(folder, "full", False, length=4)
    assert_close_above(plan, peaks_under(plan, folder), most=1.05)


@pytest.mark.parametrize(("shares", "places"), [({0: 0.7, 1: 0.7}, {0, 1}), ({0: 0.75, "cpu": 1}, {0, "cpu"})])
def test_a_map_that_the_planner_chose(shares, places):
    folder = saved(tiny_model("llama", **SIZES))
    whole = planned(plan_for(folder, "full", False))[0]
    plan = plan_for(folder, "full", False, {device: int(share * whole) for device, share in shares.items()})
    assert set(plan.device_map.values()) == places and min(plan.free().values()) >= 0
    assert_close_above(plan, peaks_under(plan, folder), most=1.2)


@pytest.mark.long
@pytest.mark.parametrize("step", [("full", False), ("lora", True)])
@pytest.mark.parametrize("family", OTHER_FAMILIES)
def test_other_families(family, step):
    experts = {"moe_intermediate_size": 48, "num_experts": 8, "num_local_experts": 8, "num_experts_per_tok": 2}
    folder = saved(build(f"{family}ForCausalLM", **COMMON | SIZES | experts | {"head_dim": 16}))
    plan = plan_for(folder, *step)
    assert_close_above(plan, peaks_under(plan, folder), most=1.3)


def test_the_meter_sees_a_backward_pass():
    layer = torch.nn.Linear(256, 256, bias=False).to(1)
    states = torch.ones(1, 256, device=1)
    with PeakMeter(layer) as meter:
        layer(states).sum().backward()
    assert meter.peaks()[1] == pytest.approx(2 * layer.weight.nbytes, rel=0.01)
