"""Config arguments that the rules get wrong, or that a default config leaves for a checkpoint to supply."""

from typing import Any

from sweep.tiny_sizes import EXPERTS, HEAD_WIDTH, HEADS, VOCABULARY, WIDTH


def _rope(**parameters: Any) -> dict[str, Any]:
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 10000.0, **parameters}}


MROPE = _rope(mrope_section=[2, 2, 4])
HALF_MROPE = _rope(mrope_section=[1, 1, 2], partial_rotary_factor=0.5)
GEMMA4_TEXT = {"global_head_dim": 2 * HEAD_WIDTH}
GEMMA4_EXPERTS = {"num_experts": EXPERTS, "top_k_experts": 2, "moe_intermediate_size": WIDTH}
SHARED_KEYS = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
ONE_TILE = {"image_grid_pinpoints": [[56, 56]]}
SMALL_CODEBOOK = {"channel_multiplier": [1, 1], "num_res_blocks": 1, "resolution": 8}
SAM = {"output_channels": WIDTH, "window_size": 2}
OCR_EXPERTS = {"mlp_layer_types": ["dense", "sparse"]}
MUSICGEN = {"num_codebooks": 2, "decoder_start_token_id": 0}
OMNI = {"vision_start_token_id": 60}

# Keyed by the model type of a config or sub-config. A dict given for a sub-config holds that sub-config's overrides.
OVERRIDES: dict[str, dict[str, Any]] = {
    "apertus1p5": {
        "image_token_offset": 32,
        "audio_token_offset": 48,
        "vision_config": SMALL_CODEBOOK | {"codebook_size": 16},
        "audio_config": {"codebook_size": 16},
    },
    "aria": {"projector_patch_to_query_dict": {16: 4}},
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"num_hidden_layers": 2},
    "chameleon": {
        "vocabulary_map": {"<image>": 60} | {f"IMGIMG{letter}Z": 40 + i for i, letter in enumerate("ABCDEFGH")},
        "vq_config": SMALL_CODEBOOK | {"num_embeddings": 8},
    },
    "cohere_asr_v2_alignment_head": {"word_timestamp_layer": 0, "word_boundary_layer": 1},
    "cohere_compass_text": {"rope_parameters": {"full_attention": MROPE["rope_parameters"]}},
    "dbrx": {"attn_config": {"rope_theta": 10000.0, "clip_qkv": 8.0}},
    "deepseek_ocr2_sam_vision_model": SAM,
    "deepseek_ocr2_text": OCR_EXPERTS,
    "diffusion_gemma": {"canvas_length": 4},
    "diffusion_gemma_text": GEMMA4_TEXT | GEMMA4_EXPERTS,
    "dory": {
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        "n_input_layers": 1,
        "n_recurrent_layers": 1,
        "n_output_layers": 1,
    },
    "dots1": {"n_routed_experts": EXPERTS, "n_shared_experts": 1},
    "dots3_note_text": {
        "swa_num_attention_heads": HEADS,
        "swa_num_key_value_heads": HEADS,
        "swa_head_dim": HEAD_WIDTH,
        "swa_v_head_dim": HEAD_WIDTH,
        "swa_qk_nope_head_dim": 8,
        "swa_q_lora_rank": 8,
        "swa_kv_lora_rank": 8,
    },
    "emu3": {
        "vocabulary_map": {"<image>": 60, "<|extra_200|>": 61}
        | {f"<|visual token {i:06}|>": 40 + i for i in range(8)},
        "vq_config": {"channel_multiplier": [1, 1], "num_res_blocks": 1, "codebook_size": 8},
    },
    "ernie4_5_vl_moe_text": MROPE | {"moe_intermediate_size": [WIDTH, WIDTH]},
    "falcon_h1": {"mamba_d_ssm": 2 * WIDTH, "mamba_d_head": HEAD_WIDTH},
    "florence_vision": {"depths": (1, 1, 1, 1), "window_size": 4},
    "fun_asr_nano": {"adaptor_config": {"intermediate_size": WIDTH // 4}},
    "fuyu": {"patch_size": 4},
    "gemma3": {"mm_tokens_per_image": 4},
    "gemma3n_text": SHARED_KEYS
    | {"num_kv_shared_layers": 2, "intermediate_size": WIDTH, "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]},
    "gemma4": {"vision_config": {}, "text_config": GEMMA4_EXPERTS | {"enable_moe_block": True}},
    "gemma4_text": GEMMA4_TEXT,
    "gemma4_unified": {"vision_config": {"patch_size": 4}},
    "gemma4_unified_text": GEMMA4_TEXT,
    "glm4v_moe_text": HALF_MROPE,
    "glm4v_text": MROPE,
    "glm_ocr_text": MROPE,
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granite4_vision": ONE_TILE
    | {
        "downsample_rate": "1/2",
        "deepstack_layer_map": [[-1, 0]],
        "spatial_target_layers": [1, 1, 1, 1],
        "vision_config": {"hidden_size": 64, "patch_size": 14, "image_size": 56},
    },
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "hrm_text": {"num_layers_per_stack": None, "H_cycles": 1, "L_cycles": 2},
    "hunyuan_v1_moe": {"num_experts": EXPERTS, "moe_topk": 2},
    "hunyuan_vl_text": MROPE,
    "hy_v4_vl_text": _rope(mrope_section=[1, 1, 2]),
    "inkling_vision": {"patch_size": 4},
    "janus_vqgan": {"channel_multiplier": [1, 1], "num_res_blocks": 1},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_layers": None, "kv_source_layers": None, "mlp_only_layers": [0], "index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "llama4_vision_model": {"intermediate_size": 4 * WIDTH},
    "llava_next": ONE_TILE,
    "llava_next_video": ONE_TILE,
    "llava_onevision": ONE_TILE,
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 2 * HEADS},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "mllama_vision_model": {"vision_output_dim": 2 * WIDTH},
    "molmo2_adapter": {"vision_feature_layer": [1, 0]},
    "molmo2_vision": {"image_size": [56, 56], "num_position_embeddings": 16},
    "molmo3_adapter": {"vision_feature_layer": [1, 0]},
    "molmo3_vision": {"image_size": [56, 56], "num_position_embeddings": 16},
    "moonshine_streaming": {"num_key_value_heads": HEADS},
    "muse_glimmer": {"out_hidden_size": 4 * WIDTH},
    "muse_spark": {"out_hidden_size": 4 * WIDTH},
    "musicgen_decoder": MUSICGEN,
    "musicgen_melody_decoder": MUSICGEN,
    "nllb-moe": {"encoder_sparse_step": 2, "decoder_sparse_step": 2},
    "paddleocr_vl_text": MROPE,
    "phi4_multimodal_vision": {"crop_size": 56},
    "qwen2_5_omni_text": MROPE,
    "qwen2_5_omni_thinker": OMNI,
    "qwen2_5_vl_text": MROPE,
    "qwen2_vl_text": MROPE,
    "qwen3_omni_moe_thinker": OMNI,
    "qwen4_exp_text": {
        "indexer_n_heads": HEADS,
        "indexer_kv_heads": 1,
        "indexer_head_dim": HEAD_WIDTH,
        "indexer_budget": 16,
        "indexer_compress_ratio": 2,
    },
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {
        "axial_pos_embds": False,  # They would tie training to one sequence length.
        "attn_layers": ["local", "lsh"],
        "hash_seed": 0,
    },
    "shieldgemma2": {"mm_tokens_per_image": 4},
    "step3p5": {"sliding_window": 64},
    "t5gemma2_encoder": {"mm_tokens_per_image": 4},
    "unlimited_ocr_sam_vision_model": SAM,
    "vibevoice_acoustic_tokenizer_encoder": {"depths": [1] * 7, "num_filters": 2, "vae_std": 0.0},
    "vipllava": {"vision_feature_layers": [-2, -1]},
    "xlstm": {"hidden_size": VOCABULARY, "embedding_dim": VOCABULARY},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "num_hidden_layers": 3,
        "layers_block_type": ["linear_attention", "hybrid", "hybrid"],
        "attention_hidden_size": None,
        "attention_head_dim": None,
    },
}
