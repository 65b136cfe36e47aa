"""The worker's measurements of the cache of experts, against the same memory as whole layers."""

import time
from typing import Any

import torch
from offload_jobs import MIXTURE, SMALL_MIXTURE

from transformers import AutoModelForCausalLM, Qwen3MoeConfig


CACHED_SHARE = 0.3
# A layer takes its experts from its favourites this often, which makes the cache hit about four times in five.
FAVOURITES, FAVOURITE_SHARE = 32, 0.8
POSITIONS = 1024
PROMPT_LENGTH = 16


def expert_cache_runs(is_small: bool, repeats: int) -> dict[str, Any]:
    """By way, the tokens a second of each repeat. One model takes the two placements in turn."""
    model = _mixture(is_small)
    speeds: dict[str, list[float]] = {"layers": [], "cache": []}
    texts = {}
    for _ in range(repeats):
        for way, runs in speeds.items():
            _place(model, way)
            tokens = 24 if is_small else 200
            texts[way] = _answer(model, tokens)  # it records the graphs, and fills the slots
            runs.append((tokens - 1) / (_seconds(model, tokens) - _seconds(model, 1)))
    return speeds | {"is_same_text": texts["layers"] == texts["cache"]}


def expert_cache_bytes() -> dict[str, Any]:
    """By way, the share of a token's experts that crosses the bus of a simulated GPU."""
    from simulated_gpus import count_traffic

    model = _mixture(is_small=True, num_hidden_layers=10)
    per_token = _bytes_of_experts(model) * model.config.num_experts_per_tok / model.config.num_experts
    shares = {}
    for way in ("layers", "cache"):
        _place(model, way)
        totals = []
        for tokens in (40, 40, 1, 61):
            with count_traffic() as traffic:
                _answer(model, tokens)
            totals.append(traffic.bytes)
        shares[way] = (totals[3] - totals[2]) / 60 / per_token
    return shares


def _mixture(is_small: bool, **overrides: int) -> Any:
    torch.manual_seed(0)
    config = Qwen3MoeConfig(eos_token_id=None, **(SMALL_MIXTURE if is_small else MIXTURE) | overrides)
    with torch.device("cuda:0"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    _route_by_position(model)
    return model


def _route_by_position(model: Any) -> None:
    """Made-up weights would route anyhow. A table of experts by position can be replayed."""
    config, current = model.config, {}
    rotate = model.model.rotary_emb.forward

    def noting_positions(states: torch.Tensor, position_ids: torch.Tensor) -> Any:
        current["positions"] = position_ids.flatten()
        return rotate(states, position_ids)

    def following(table: torch.Tensor, route: Any) -> Any:
        return lambda states: (*route(states)[:2], table[current["positions"] % POSITIONS])

    model.model.rotary_emb.forward = noting_positions
    odds = torch.full((POSITIONS, config.num_experts), (1 - FAVOURITE_SHARE) / (config.num_experts - FAVOURITES))
    odds[:, :FAVOURITES] = FAVOURITE_SHARE / FAVOURITES
    for layer in model.model.layers:
        table = odds.multinomial(config.num_experts_per_tok).to("cuda:0")
        layer.mlp.gate.forward = following(table, layer.mlp.gate.forward)


def _bytes_of_experts(model: Any) -> int:
    return sum(weight.nbytes for name, weight in model.named_parameters() if ".experts." in name)


def _place(model: Any, way: str) -> None:
    depth = model.config.num_hidden_layers
    on_gpu = round(CACHED_SHARE * depth) if way == "layers" else 0
    device_map = {"": 0} | {f"model.layers.{layer}.mlp.experts": "cpu" for layer in range(on_gpu, depth)}
    size = 0 if way == "layers" else int(CACHED_SHARE * _bytes_of_experts(model))
    model.set_device_map(device_map, offload_pinned=True, expert_cache=size)


def _answer(model: Any, tokens: int) -> list[int]:
    ids = torch.arange(3, 3 + PROMPT_LENGTH, device="cuda:0")[None]
    options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": tokens, "use_cuda_graph": True}
    return model.generate(ids, **options)[0].tolist()


def _seconds(model: Any, tokens: int) -> float:
    start = time.perf_counter()
    _answer(model, tokens)
    return time.perf_counter() - start
