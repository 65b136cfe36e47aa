"""What a config attribute shrinks to, by its name."""

VOCABULARY = 128
WIDTH = 32
HEADS = 2
HEAD_WIDTH = WIDTH // HEADS
LAYERS = 2
EXPERTS = 4

DEPTH_NAMES = ("num_hidden_layers", "num_layers", "n_layer", "n_layers", "depth", "layers", "num_blocks")

# An integer attribute is capped by the first pattern that matches its whole name.
CAPS = {
    r"additional_vocab_size|index_topk|indexer_budget": 16,
    r".*vocab_size.*|encoder_hash_byte_group_vocab|ngram_vocab_size_base|codebook_size|num_embeddings": VOCABULARY,
    r"qk_head_dim": HEAD_WIDTH,
    r"qk_(nope|rope)_head_dim|rotary_dim|.*state_size|mamba_d_state|.*_rank|hc_lowrank": 8,
    r".*head_?dim|.*dim_head|d_kv|d_head|mamba_d_head|kv_channels|attention_head_size": HEAD_WIDTH,
    r"mamba_n(um)?_heads": 4,
    r"(.*_)?heads|n_head|num_query_groups|o_groups|heads_per_ngram|num_conv_pos_embedding_groups": HEADS,
    r"n_groups?|topk_group|num_expert_group|first_k_dense_replace|num_dense_layers|insert_layer_id": 1,
    r"num_experts_per_tok(en)?|moe_k|moe_topk|zero_expert_num|hc_sinkhorn_iters|num_inference_steps": 2,
    r"(moe_)?num_experts|num_local_experts|n_routed_experts": EXPERTS,
    r"(.*_)?(layers|depth)|n_layer|num_blocks|num_layers_per_stack|n_layers_per_attn_res_block": LAYERS,
    r"num_query_tokens|resampler_n(um)?_latents|latent_query_num|num_filters": 4,
    r"(mamba_)?chunk_size|attention_window|num_conv_pos_embeddings": 16,
    r".*(hidden|intermediate|embed|embedding|ffn|mlp|proj|projection|output|out|input|in|mid|codevector)_(size|dim)"
    r"(_mlp|_global|_per_layer_input)?|d_model|d_ff|d_inner|dff|dim_ff|emb_dim|n_embd|feed_forward_size|lru_width"
    r"|.*_channels?|share_expert_dim|codebook_dim|.*_hidden_dimension|.*net_units|upsample_groups|latent_size"
    r"|adapter_input_size|hidden_sizes|conv_dim|mm_embed_dim|output_proj_dims|dim_model_base": WIDTH,
    r".*max_position_embeddings|max_(en|de)coder_position_embeddings|n_positions|n_ctx|max_seq_len": 512,
    r"position_embedding_size": 64,
    r"max_source_positions": 16,
}

# These match a pattern above but describe the input or the structure, not a width.
KEPT = {
    "feature_projection_input_dim",
    "num_feat_extract_layers",
    "num_channels",
    "make_ngram_vocab_size_divisible_by",
}

# Several default configs leave these at None although their model needs a number.
REQUIRED = {"head_dim": HEAD_WIDTH, "num_key_value_heads": HEADS, "num_experts_per_tok": 2}
