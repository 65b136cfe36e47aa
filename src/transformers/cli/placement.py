"""`transformers placement`: plan or explain a placement from the command line."""

import json
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any, Literal

import typer

from .options import with_one_line_errors


@with_one_line_errors
def placement(
    model: Annotated[str, typer.Argument(help="The model ID, or a folder with its config.json, or an adapter's.")],
    assistant: Annotated[str | None, typer.Option(help="A draft model to place with it.")] = None,
    max_memory: Annotated[
        str | None, typer.Option(help="Such as 0=24GiB,1=24GiB,cpu=64GiB. By default, the free memory here.")
    ] = None,
    batch_size: Annotated[int, typer.Option(help="The number of prompts in a call.")] = 1,
    max_length: Annotated[int, typer.Option(help="The most tokens in a row, with its prompt.")] = 4096,
    num_beams: Annotated[int, typer.Option(help="The rows for each prompt.")] = 1,
    dtype: Annotated[str | None, typer.Option(help="Such as bfloat16. By default, the config's.")] = None,
    check: Annotated[
        Path | None, typer.Option(metavar="MAP.json", help="Explain this device map in place of planning one.")
    ] = None,
    # The command group turns `--json` into this, and would swallow it if there were no `--format`.
    output_format: Annotated[
        Literal["text", "json"], typer.Option("--format", help="JSON has the maps, and sizes in bytes. Short: --json.")
    ] = "text",
    prefill_chunk_size: Annotated[
        int | None, typer.Option(help="The tokens of a prompt in one pass. By default, all that fit.")
    ] = None,
    quantization: Annotated[str | None, typer.Option(help="Quantization method: 'bnb-4bit' or 'bnb-8bit'.")] = None,
    use_cuda_graph: Annotated[
        bool | None, typer.Option(help="Replay decoding steps as CUDA graphs. By default, where there is room.")
    ] = None,
    offload_pinned: Annotated[bool | None, typer.Option(help="Pin the weights in RAM, as by default.")] = None,
    expert_cache: Annotated[
        str | None, typer.Option(help="GPU memory for the experts in use, or 0 for none. By default, what is spare.")
    ] = None,
    training: Annotated[
        str | None, typer.Option(metavar="lora|full", help="Leave room for a step with AdamW, and not to generate.")
    ] = None,
    gradient_checkpointing: Annotated[bool, typer.Option(help="Plan that step with gradient checkpointing.")] = False,
) -> None:
    """Plan where a model's weights go, with room to generate, before loading anything."""
    from ..placement.plan_files import read_device_maps
    from ..planning.planner import plan_placement

    own_map = None if check is None else read_device_maps(check)[0]
    plan = plan_placement(
        model,
        assistant,
        max_memory,
        batch_size,
        max_length,
        num_beams=num_beams,
        dtype=dtype,
        quantization_config=_quantization_config(quantization),
        device_map=own_map,
        prefill_chunk_size=prefill_chunk_size,
        use_cuda_graph=use_cuda_graph,
        offload_pinned=offload_pinned,
        expert_cache=expert_cache,
        training=training,
        gradient_checkpointing=gradient_checkpointing,
    )
    typer.echo(json.dumps(plan.to_dict(), indent=2) if output_format == "json" else plan)


def _quantization_config(name: str | None) -> Any:
    """The one that `transformers serve` loads with."""
    if name is None:
        return None
    from .serving.model_manager import ModelLoader

    if (config := ModelLoader.get_quantization_config(SimpleNamespace(quantization=name.strip().lower()))) is None:
        raise ValueError(f"--quantization must be 'bnb-4bit' or 'bnb-8bit', but is {name!r}.")
    return config
