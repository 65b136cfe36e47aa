"""Says why a plan is not what one might expect, or why there is none."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ..placement.places import Place
from ..placement.sizes import format_size
from .arranging import Arrangement, Arranger, Budgets, Way
from .chunking import with_smaller_chunks
from .memory import gpus_in, label
from .workload import Workload


def notes_on(arrangement: Arrangement, arranger: Arranger, budgets: Budgets, asked: Workload) -> Iterator[str]:
    if arrangement.workload != asked:
        yield (
            "A whole prompt's pass would take too much room, so it is read with "
            f"prefill_chunk_size={arrangement.workload.prefill_chunk_size}. A model that is loaded with this plan "
            "does that by itself. With a plain copy of the map, pass it to generate()."
        )
    gpus = gpus_in(budgets)
    used = set(arrangement.device_map.values())
    if gpus and used.isdisjoint(gpus):
        yield _why_the_cpu_computes(arranger, budgets, asked)
    elif not arrangement.is_on_gpus:
        for gpu in gpus:
            if gpu not in used and gpu != arrangement.draft_device:
                yield f"{label(gpu)} is left empty: it is too small for the next part, with its cache and room."
    checkpointed = None if arrangement.is_on_gpus else _with_checkpointing(arranger, asked)
    if gpus and checkpointed and arranger.all_on_gpus(budgets, checkpointed):
        yield "With gradient_checkpointing=True, all of the model would stay on the GPUs."
    if gpus and arrangement.draft_device == "cpu":
        need = format_size(arranger.draft_need(arrangement.workload))
        yield f"The draft is on the CPU: it takes {need}, which no GPU has to spare."


def _why_the_cpu_computes(arranger: Arranger, budgets: Budgets, workload: Workload) -> str:
    gpu = max(gpus_in(budgets), key=budgets.__getitem__)
    ways: list[Way] = [arranger.all_on_gpus, arranger.draft_on_cpu, arranger.offloaded]
    need = format_size(budgets[gpu] + _lacking(arranger, budgets, workload, gpu, ways))
    quantization = arranger.target.empty.quantization
    if arranger.target.empty.packed and not quantization.can_offload:
        reason = f"weights in the {quantization.method} format cannot be offloaded, so it takes {need}"
    else:
        held = "its activations" if workload.training else "its cache"
        reason = f"even with its weights offloaded, {held} and one pass take {need}"
    return f"The model runs on the CPU: {reason} on {label(gpu)}, which has {format_size(budgets[gpu])}."


def shortfall(arranger: Arranger, budgets: Budgets, workload: Workload) -> str:
    """For a model that does not fit: by how much, and what would."""

    def largest(name: str, workload: Workload) -> int:
        def is_too_large(value: int) -> bool:
            changes: dict[str, Any] = {name: value}
            return not arranger.fits(budgets, replace(workload, **changes))

        return bisect_left(range(1, getattr(workload, name) + 1), True, key=is_too_large)

    device = max(budgets.keys() - {"disk"}, key=lambda device: (device != "cpu", budgets[device], str(device)))
    extra = _lacking(arranger, budgets, workload, device, arranger.ways)

    remedies = []
    if batch_size := largest("batch_size", workload):
        remedies.append(f"batch_size={batch_size}")
    if max_length := largest("max_length", workload):
        remedies.append(f"max_length={max_length}")
    chunked = with_smaller_chunks(arranger.target, workload)
    if chunked and arranger.fits(budgets, chunked[-1]):
        longest = chunked[bisect_left(chunked, True, key=lambda each: arranger.fits(budgets, each))]
        remedies.append(f"prefill_chunk_size={longest.prefill_chunk_size}")
    checkpointed = _with_checkpointing(arranger, workload)
    if checkpointed and arranger.fits(budgets, checkpointed):
        remedies.append("gradient_checkpointing=True")
    if not remedies and (max_length := largest("max_length", replace(workload, batch_size=1))):
        remedies.append(f"batch_size=1 and max_length={max_length}")
    if checkpointed and not remedies and (max_length := largest("max_length", replace(checkpointed, batch_size=1))):
        remedies.append(f"gradient_checkpointing=True, batch_size=1 and max_length={max_length}")
    advice = f"It would fit with {', or with '.join(remedies)}." if remedies else "No batch size or length would fit."
    if not remedies and workload.training and workload.training.kind == "full":
        advice += ' With training="lora", only an adapter needs gradients and the optimizer\'s state.'
    if workload.training and arranger.target.empty.merged:
        advice += " A LoRA on fused experts keeps a copy of them. One on attention alone takes far less."
    purpose = " for training" if workload.training else ""
    return (
        f"{arranger.target.name} does not fit{purpose} at batch_size={workload.batch_size} and "
        f"max_length={workload.max_length}: it needs {format_size(extra)} more on {label(device)}. {advice}"
    )


def _with_checkpointing(arranger: Arranger, workload: Workload) -> Workload | None:
    """The same training step with gradient checkpointing, if it has none yet and the model supports it."""
    training = workload.training
    if not training or training.gradient_checkpointing or not arranger.target.model.supports_gradient_checkpointing:
        return None
    return replace(workload, training=replace(training, gradient_checkpointing=True))


def _lacking(arranger: Arranger, budgets: Budgets, workload: Workload, device: Place, ways: list[Way]) -> int:
    """The bytes that `device` lacks for one of `ways` to fit."""
    enough = arranger.target_need(workload) + arranger.draft_need(workload)
    extras = range(0, 2 * enough, max(enough // 4096, 1))

    def is_enough(extra: int) -> bool:
        return arranger.fits({**budgets, device: budgets[device] + extra}, workload, ways)

    return extras[bisect_left(extras, True, key=is_enough)]
