"""Every option of `generate()`, as calls to compare across placements and drafts."""

import torch

from transformers import (
    LogitsProcessorList,
    MinLengthLogitsProcessor,
    StoppingCriteriaList,
    SynthIDTextWatermarkingConfig,
    WatermarkingConfig,
)

from ..placement_utils import ALL_OUTPUTS, tiny_tokenizer


class CountingProcessor:
    """Bans other tokens at each call, so one call too many changes the text."""

    def __init__(self):
        self.seen = []

    def __call__(self, input_ids, scores):
        self.seen.append(input_ids.tolist())
        scores[:, len(self.seen) % 3 :: 3] = -torch.inf
        return scores


class CountingRule:
    def __init__(self, calls):
        self.calls, self.seen = calls, []

    def __call__(self, input_ids, scores):
        self.seen.append((input_ids.tolist(), None if scores is None else len(scores)))
        return len(self.seen) >= self.calls + torch.arange(len(input_ids), device=input_ids.device)


class Recorder:
    def __init__(self):
        self.seen = []

    def put(self, tokens):
        self.seen.append(tokens.tolist())

    def end(self):
        self.seen.append("end")


class Interrupter(Recorder):
    """A streamer that cancels the call once it has `count` new tokens."""

    def __init__(self, count):
        super().__init__()
        self.count = count

    def put(self, tokens):
        super().put(tokens)
        if len(self.seen) > self.count:
            raise KeyboardInterrupt


EVEN_TOKENS = list(range(4, 60, 2))
SYNTHID = {"ngram_len": 2, "keys": [3, 5], "sampling_table_size": 64}
# Functions, since some options hold state.
GREEDY = {
    "plain": lambda: {},
    "max_length": lambda: {"max_length": 14, "max_new_tokens": None},
    "min_length": lambda: {"min_length": 12, "eos_token_id": EVEN_TOKENS},
    "min_new_tokens": lambda: {"min_new_tokens": 3, "eos_token_id": EVEN_TOKENS, "pad_token_id": 0, "bos_token_id": 1},
    "max_time": lambda: {"max_time": 0.0},
    "stop_strings": lambda: {"stop_strings": ["a", "e", "h"], "tokenizer": tiny_tokenizer()},
    "repetition_penalty": lambda: {"repetition_penalty": 3.0, "no_repeat_ngram_size": 2},
    "encoder_penalties": lambda: {"encoder_repetition_penalty": 2.0, "encoder_no_repeat_ngram_size": 2},
    "bad_words": lambda: {"bad_words_ids": [[token] for token in EVEN_TOKENS] + [[5, 7]]},
    "sequence_bias": lambda: {"sequence_bias": [[[9], 4.0], [[9, 9], -9.0]]},
    "forced_tokens": lambda: {"forced_bos_token_id": 5, "forced_eos_token_id": 41},
    "clean_scores": lambda: {"remove_invalid_values": True, "renormalize_logits": True},
    "length_decay": lambda: {"exponential_decay_length_penalty": (1, 2.0), "eos_token_id": 2},
    "suppress": lambda: {"suppress_tokens": EVEN_TOKENS, "begin_suppress_tokens": list(range(3, 40, 2))},
    "allowed_tokens": lambda: {"prefix_allowed_tokens_fn": lambda _, ids: [10 + len(ids) % 20, 30 + len(ids) % 20]},
    "guidance": lambda: {"guidance_scale": 1.5, "negative_prompt_ids": torch.tensor([[9, 10, 11]])},
    "watermark": lambda: {"watermarking_config": WatermarkingConfig(bias=4.0)},
    "synthid": lambda: {"watermarking_config": SynthIDTextWatermarkingConfig(**SYNTHID)},
    "own_processors": lambda: {
        "logits_processor": LogitsProcessorList([CountingProcessor(), MinLengthLogitsProcessor(12, 2)])
    },
    "own_stop_rule": lambda: {"stopping_criteria": StoppingCriteriaList([CountingRule(4)])},
    "streamer": lambda: {"streamer": Recorder()},
    "output_flags": lambda: ALL_OUTPUTS | {"output_attentions": True, "output_hidden_states": True},
    "static_cache": lambda: {"cache_implementation": "static", "max_cache_len": 16, "disable_compile": True},
    "offloaded_cache": lambda: {"cache_implementation": "offloaded"},
    "chunked_prefill": lambda: {"prefill_chunk_size": 3},
    "token_healing": lambda: {"token_healing": True, "tokenizer": tiny_tokenizer()},
}
SAMPLING = {
    "temperature": lambda: {"do_sample": True, "temperature": 0.7, "top_k": 8, "top_p": 0.9},
    "min_p": lambda: {"do_sample": True, "min_p": 0.05, "typical_p": 0.9, "top_h": 0.9},
    "cutoffs": lambda: {"do_sample": True, "epsilon_cutoff": 0.01, "eta_cutoff": 0.02},
}
# These run without a draft, whether they are given one or not.
UNDRAFTED = {
    "beams": lambda: {"num_beams": 3, "num_return_sequences": 2, "length_penalty": 0.5, "early_stopping": True},
    "beam_sampling": lambda: {"num_beams": 2, "do_sample": True},
    "dola": lambda: {"dola_layers": "low"},
}
# These take no draft model.
ALONE = {
    "no_cache": lambda: {"use_cache": False},
    "prompt_lookup": lambda: {"prompt_lookup_num_tokens": 3, "max_matching_ngram_size": 1},
    "early_exit": lambda: {"assistant_early_exit": 1},
}
DRAFT_SETTINGS = {
    "num_assistant_tokens": 3,
    "num_assistant_tokens_schedule": "heuristic_transient",
    "assistant_confidence_threshold": 0.05,
}


def observed_calls(options):
    """What the user's own objects in `options` have seen."""
    objects = [*options.get("logits_processor", []), *options.get("stopping_criteria", []), options.get("streamer")]
    return [item.seen for item in objects if hasattr(item, "seen")]
