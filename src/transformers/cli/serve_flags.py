"""The flags that this fork adds to `transformers serve`, checked as far as that needs no model."""

from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Annotated, Any

import typer

from .options import OptionError, blaming


if TYPE_CHECKING:
    from ..placement.places import Place
    from .serving.model_manager import ModelLoader
    from .serving.placement import Placement
    from .serving.utils import GenerationState

AssistantModel = Annotated[
    str | None, typer.Option(help="A draft model, which is loaded and unloaded with each model that is served.")
]
AssistantDevice = Annotated[
    str | None, typer.Option(help="Where the draft goes, such as cuda:1. By default, as planned or beside the model.")
]
MaxMemory = Annotated[
    str | None, typer.Option(help="The memory for a model and its draft, such as 0=24GiB,1=24GiB,cpu=64GiB.")
]
DeviceMap = Annotated[
    str | None, typer.Option(help="A JSON file with a device map, or with the output of `placement --json`.")
]
OffloadPinned = Annotated[bool, typer.Option(help="Lock offloaded weights in RAM, and let the GPU read them there.")]
ExpertCache = Annotated[str | None, typer.Option(help="GPU memory for the offloaded experts in use, such as 8GiB.")]
UseCudaGraph = Annotated[bool, typer.Option(help="Replay decoding steps as CUDA graphs.")]
PromptLookup = Annotated[bool, typer.Option(help="With no draft model, draft what followed the same words earlier.")]
PrefixCache = Annotated[
    str | None, typer.Option(help="RAM for the caches of recent requests. 2GiB by default, and 0 turns it off.")
]
MaxQueue = Annotated[int, typer.Option(min=1, help="The most requests that run or wait. Any more get a 429.")]

DEFAULT_PREFIX_CACHE = 2 * 2**30
DEFAULT_MAX_QUEUE = 1024
AUTOMATIC = ("planned", "auto", "balanced", "balanced_low_0", "sequential")


@dataclass(frozen=True)
class Flags:
    assistant_model: str | None = None
    assistant_device: int | str | None = None
    max_memory: str | None = None
    device_map: str | None = None
    offload_pinned: bool = False
    use_cuda_graph: bool = False
    expert_cache: str | None = None
    prompt_lookup: bool = False
    prefix_cache: str | None = None

    @classmethod
    def among(cls, arguments: dict[str, Any]) -> "Flags":
        """Picks the flags out of the arguments of `transformers serve`. A missing one keeps its default."""
        names = {field.name for field in fields(cls)}
        return cls(**{name: value for name, value in arguments.items() if name in names})

    def placement(
        self, loader: "ModelLoader", generation_state: "GenerationState", force_model: str | None
    ) -> "Placement | None":
        """What loads models by these flags. With none of them, the server loads as on stock."""
        generation_state.prefix_cache_size = self.prefix_cache_size()
        if self == Flags(prefix_cache=self.prefix_cache) and loader.device != "planned":
            return None
        from .serving.placement import Placement

        return Placement(self, loader, generation_state, force_model)

    def refuse_conflicts(self, device: int | str) -> None:
        if self.assistant_device is not None and self.assistant_model is None:
            raise OptionError("--assistant-device needs --assistant-model.")
        if self.device_map is not None and device != "auto":
            raise OptionError("--device-map cannot be used with --device: the map says where the model goes.")
        if self.device_map is not None and self.max_memory is not None:
            raise OptionError("--device-map cannot be used with --max-memory: the map says where the model goes.")
        if self.max_memory is not None and device not in AUTOMATIC:
            raise OptionError(f"--max-memory cannot be used with --device {device}, which takes the whole model.")

    def budgets(self) -> "dict[Place, int] | None":
        from ..planning.memory import budgets_from

        if self.max_memory is None:
            return None
        with blaming("--max-memory"):
            budgets = budgets_from(self.max_memory)
            for device in budgets:
                _present(device, "it")
        return budgets

    def cache_size(self) -> int | None:
        """In bytes. None leaves it to a plan."""
        from ..placement.sizes import parse_size

        with blaming("--expert-cache"):
            return None if self.expert_cache is None else parse_size(self.expert_cache)

    def prefix_cache_size(self) -> int:
        """In bytes."""
        from ..placement.sizes import parse_size

        with blaming("--prefix-cache"):
            return DEFAULT_PREFIX_CACHE if self.prefix_cache is None else parse_size(self.prefix_cache)

    def maps(self, device: int | str) -> tuple[Any, dict[str, Any] | None]:
        """The `device_map` of the target, and that of the draft if a flag gives one."""
        from ..placement.plan_files import read_device_maps

        draft = None
        if self.device_map in AUTOMATIC:
            raise OptionError(f"--device-map takes a JSON file. Did you mean --device {self.device_map}?")
        if self.device_map is None:
            target = _strategy_or_map(device)
        else:
            with blaming("--device-map"):
                target, draft = read_device_maps(self.device_map)
            target = self._checked(target, "the entry")
        if self.assistant_device not in (None, "auto"):
            return target, _whole_on(self.assistant_device, "--assistant-device")
        if draft and self.assistant_model:
            return target, self._checked(draft, "the draft's entry")
        return target, None

    def _checked(self, device_map: dict[str, Any], source: str) -> dict[str, Any]:
        with blaming(f"--device-map {self.device_map}"):
            device_map.update({entry: _present(device, f"{source} {entry!r}") for entry, device in device_map.items()})
        return device_map


def _strategy_or_map(device: int | str) -> str | dict[str, int | str]:
    """The `device_map` that `--device` stands for."""
    from ..placement.suggestions import near_words

    if device in AUTOMATIC:
        return str(device)
    if near := near_words(str(device), AUTOMATIC):
        raise OptionError(f"--device {device} is neither a device nor a strategy. Did you mean {near[0]!r}?")
    return _whole_on(device, "--device")


def _whole_on(device: Any, flag: str) -> dict[str, Any]:
    with blaming(flag):
        if (device := _present(device, "it")) == "disk":
            raise ValueError("'disk' cannot compute.")
    return {"": device}


def _present(written: object, source: str) -> int | str:
    """The place, found by counting. A tensor would leave a context on the GPU, in a process that never computes."""
    from ..placement.places import absence_error, accelerators, canonical, parse_device

    place = canonical(parse_device(written, source))
    names = accelerators()
    kinds = [name.partition(":")[0] for name in names]
    if place not in ["cpu", "disk", *range(len(names)), *names, *kinds]:
        raise absence_error(written, source)
    return place
