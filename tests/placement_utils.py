"""Tiny random models, and the placements that the tests put them in."""

import copy
import json
import string
import tempfile
from contextlib import contextmanager
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import transformers
from transformers import PreTrainedTokenizerFast, set_seed


VOCAB_SIZE = 64
# Large weights keep the two best logits apart, and make the tokens depend on every layer.
COMMON = {"vocab_size": VOCAB_SIZE, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = COMMON | {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.5,
}
SEQ2SEQ = COMMON | {
    "d_model": 16,
    "encoder_layers": 2,
    "decoder_layers": 2,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 32,
    "decoder_ffn_dim": 32,
    "decoder_start_token_id": 1,
    "init_std": 0.5,
}
WHISPER = SEQ2SEQ | {
    "num_mel_bins": 8,
    "max_source_positions": 10,
    "max_target_positions": 64,
    "begin_suppress_tokens": None,
}
VISION = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
IMAGE_TOKEN = VOCAB_SIZE - 1
DYNAMIC_ROPE = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
YARN = DYNAMIC_ROPE | {"rope_type": "yarn", "original_max_position_embeddings": 12}
LONG_ROPE = YARN | {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
ARCHITECTURES = {
    "llama": ("LlamaForCausalLM", DECODER),
    "mistral": ("MistralForCausalLM", DECODER | {"sliding_window": None}),
    "mixtral": ("MixtralForCausalLM", DECODER | {"num_local_experts": 4}),
    "sliding": ("MistralForCausalLM", DECODER | {"sliding_window": 5}),
    "hybrid": (
        "Qwen3NextForCausalLM",
        DECODER
        | {"head_dim": 8, "num_experts": 0, "layer_types": ["linear_attention", "full_attention"] * 2}
        | dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 8)
        | dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2),
    ),
    "mamba": (
        "MambaForCausalLM",
        COMMON | {"hidden_size": 16, "state_size": 4, "num_hidden_layers": 2, "initializer_range": 0.5},
    ),
    # These three rescale their positions at the 13th token.
    "dynamic_rope": ("LlamaForCausalLM", DECODER | {"max_position_embeddings": 12, "rope_parameters": DYNAMIC_ROPE}),
    "longrope": ("LlamaForCausalLM", DECODER | {"max_position_embeddings": 128, "rope_parameters": LONG_ROPE}),
    "phi3": (
        "Phi3ForCausalLM",
        DECODER
        | {"max_position_embeddings": 128, "original_max_position_embeddings": 12, "rope_parameters": LONG_ROPE},
    ),
    "yarn": ("LlamaForCausalLM", DECODER | {"max_position_embeddings": 48, "rope_parameters": YARN}),
    "pythia": ("GPTNeoXForCausalLM", DECODER),
    "falcon": ("FalconForCausalLM", DECODER),
    "gpt2": ("GPT2LMHeadModel", COMMON | {"n_embd": 16, "n_layer": 4, "n_head": 2, "initializer_range": 0.5}),
    "bart": ("BartForConditionalGeneration", SEQ2SEQ | {"forced_eos_token_id": None}),
    "nllb_moe": ("NllbMoeForConditionalGeneration", SEQ2SEQ | {"num_experts": 4}),
    "whisper": ("WhisperForConditionalGeneration", WHISPER),
    "whisper_decoder": ("WhisperForCausalLM", WHISPER),
    "t5": (
        "T5ForConditionalGeneration",
        COMMON
        | {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2}
        | {"decoder_start_token_id": 0, "initializer_factor": 4.0},
    ),
    "switch": (
        "SwitchTransformersForConditionalGeneration",
        COMMON
        | {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_decoder_layers": 2, "num_heads": 2}
        | {"num_experts": 4, "num_sparse_encoder_layers": 2, "num_sparse_decoder_layers": 2}
        | {"decoder_start_token_id": 0, "initializer_factor": 4.0},
    ),
    "llava": (
        "LlavaForConditionalGeneration",
        {
            "text_config": DECODER | {"model_type": "llama"},
            "vision_config": VISION | {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4},
            "image_token_index": IMAGE_TOKEN,
        },
    ),
}
_scratch = tempfile.TemporaryDirectory()


def load_fixture(name):
    return json.loads((Path(__file__).parent / "fixtures" / name).read_text())


def scratch_folder():
    """A folder that lasts as long as the process, since a model that is offloaded to disk goes on reading it."""
    return tempfile.mkdtemp(dir=_scratch.name)


def build(class_name, seed=0, **settings):
    model_class = getattr(transformers, class_name)
    set_seed(seed)
    return model_class(model_class.config_class(**settings)).eval()


def tiny_model(architecture, seed=0, **overrides):
    class_name, settings = ARCHITECTURES[architecture]
    return build(class_name, seed, **copy.deepcopy(settings | overrides))


def shallow_model(architecture, **overrides):
    """Half as deep, for long tests on one device. Under "split" both its layers would be on one GPU."""
    settings = ARCHITECTURES[architecture][1]
    depth = {name: 2 for name in ("num_hidden_layers", "n_layer") if name in settings}
    if "layer_types" in settings:
        depth["layer_types"] = settings["layer_types"][:2]
    if "text_config" in settings:
        depth["text_config"] = settings["text_config"] | {"num_hidden_layers": 2}
    return tiny_model(architecture, **depth | overrides)


def tiny_tokenizer(variant=0):
    """Two variants with the same letters, under other ids and with other merges. The second is smaller."""
    letters = [*string.ascii_lowercase, "Ġ"][:: -1 if variant else 1]
    pairs = [(first, second) for first in ("Ġaeiou", "Ġtns")[variant] for second in "abcdeh"]
    merges = pairs[: VOCAB_SIZE - 3 - len(letters)]
    vocab = ["<pad>", "<s>", "</s>", *letters, *map("".join, merges)]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(vocab)}, merges))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", bos_token="<s>", eos_token="</s>")


def blurred(model, noise, seed=0):
    """A draft for `model`: a copy that agrees with it less often as `noise` grows."""
    draft = copy.deepcopy(model)
    set_seed(seed)
    with torch.no_grad():
        for weight in draft.parameters():
            weight.mul_(1 + noise * torch.randn_like(weight))
    return draft


def tiny_inputs(model, batch_size=1, length=8):
    """Rows after the first are left-padded, each a little more."""
    generator = torch.Generator().manual_seed(1)
    if model.main_input_name == "input_features":
        return {"input_features": torch.randn(batch_size, 8, 20, generator=generator)}
    input_ids = torch.randint(3, IMAGE_TOKEN, (batch_size, length), generator=generator)
    attention_mask = (torch.arange(length) >= torch.arange(batch_size)[:, None] % 4).long()
    inputs = {"input_ids": input_ids * attention_mask, "attention_mask": attention_mask}
    if model.config.model_type == "llava":
        inputs["input_ids"][:, -5:-1] = IMAGE_TOKEN
        inputs["pixel_values"] = torch.randn(batch_size, 3, 8, 8, generator=generator)
    return inputs


def on(device, inputs):
    return {name: value.to(device) if isinstance(value, torch.Tensor) else value for name, value in inputs.items()}


def reloaded(model, **kwargs):
    folder = scratch_folder()
    model.save_pretrained(folder)
    return type(model).from_pretrained(folder, offload_folder=scratch_folder(), **kwargs)


def map_entries(model, cut_blocks=False):
    """The finest entries that a map can have without cutting a block, or when it cuts each between its children."""

    def visit(name, module, in_block):
        children = [(f"{name}.{child_name}".lstrip("."), child) for child_name, child in module.named_children()]
        is_block = type(module).__name__ in model._no_split_modules
        if in_block or not children or (is_block and not cut_blocks):
            return [name]
        own = [*module.named_parameters(name, recurse=False), *module.named_buffers(name, recurse=False)]
        return [weight for weight, _ in own] + [entry for child in children for entry in visit(*child, is_block)]

    return visit("", model, in_block=False)


def placement_map(model, placement):
    """One device, or: split over two GPUs, cut inside its blocks, or offloaded with its embeddings."""
    if isinstance(placement, dict):
        return placement
    entries = map_entries(model, cut_blocks=placement == "cut")
    blocks = [name for name, module in model.named_modules() if type(module).__name__ in model._no_split_modules]
    return {
        "split": {name: int(index >= len(entries) / 2) for index, name in enumerate(entries)},
        "cut": {name: index % 2 for index, name in enumerate(entries)},
        "offloaded": {name: 0 if name in blocks[::2] else "cpu" for name in entries},
        "disk": {name: 0 if name in blocks[::2] else "disk" for name in entries},
    }.get(placement, placement)


def placed(model, placement):
    """A copy of `model` under `placement`."""
    device_map = placement_map(model, placement)
    return (
        reloaded(model, device_map=device_map) if isinstance(device_map, dict) else copy.deepcopy(model).to(placement)
    )


def auto_memory(model, gpus):
    """A `max_memory` under which `device_map="auto"` needs all of the GPUs."""
    size = sum(weight.numel() * weight.element_size() for weight in model.parameters())
    return dict.fromkeys(range(gpus), int(1.6 * size / gpus))


def generate(model, inputs, seed=0, **options):
    set_seed(seed)
    return model.generate(**inputs, **options)


def one_device_result(model, inputs, device, **options):
    """With everything on `device`, whose generator then draws the samples."""
    return generate(placed(model, device), on(device, inputs), **on(device, options))


def assert_same_tokens(actual, expected):
    """Also asserts that they are on the same device."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


ALL_OUTPUTS = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}


def cache_contents(cache):
    """What each layer holds, without the unused slots of a static one."""
    contents = []
    for layer in getattr(cache, "self_attention_cache", cache).layers:
        length = int(layer.get_seq_length())
        states = [getattr(layer, name, None) for name in ("keys", "values")]
        contents.append([length, *(state[..., :length, :] for state in states if state is not None)])
        contents += [getattr(layer, name, None) for name in ("conv_states", "recurrent_states")]
    return contents


def assert_same_output(actual, expected):
    """Compares all that `generate()` returned. What the model computed may be on any device."""
    assert_same_tokens(actual.sequences, expected.sequences)
    assert actual.keys() == expected.keys()
    for name in expected.keys() - {"sequences"}:
        pair = [cache_contents(output.cache) if name == "cache" else output[name] for output in (actual, expected)]
        on_loop_device = name in ("scores", "logits", "sequences_scores")
        torch.testing.assert_close(*pair, rtol=1e-3, atol=1e-3, check_device=on_loop_device, check_stride=False)


@contextmanager
def count_forwards(model):
    calls = []
    with model.register_forward_pre_hook(lambda *_: calls.append(None)):
        yield calls


def loss_and_gradients(model, inputs):
    model.zero_grad()
    set_seed(0)
    loss = model(**inputs).loss
    loss.backward()
    gradients = {name: weight.grad.cpu() for name, weight in model.named_parameters() if weight.grad is not None}
    return loss.detach().cpu(), gradients
