"""An offloaded weight is the module's real parameter at all times, and no step harms the user's files."""

import copy
import hashlib
import shutil
import subprocess
import sys
import types
from pathlib import Path

import accelerate
import peft
import pytest
import torch
from accelerate.hooks import ModelHook, add_hook_to_module, remove_hook_from_module
from torch import nn

from transformers.core_model_loading import revert_weight_conversion
from transformers.integrations.accelerate import force_accelerate_hooks, keep_accelerate_hooks
from transformers.placement.offload.disk import is_on_disk
from transformers.placement.safety_net import has_net

from ..matrices import matrix
from ..placement_utils import build, reloaded, scratch_folder, tiny_model
from .test_offload import ADAPTERS, WAYS, assert_same_logits, is_off_gpu, offloaded, offloading, saved


pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.filterwarnings("ignore"),
]
IDS = torch.tensor([[5, 9, 33, 7]])


def by_checkpoint(reference, place):
    with accelerate.init_empty_weights():
        model = type(reference)(reference.config).eval()
    device_map = offloading(reference, place)["device_map"]
    reference.save_pretrained(folder := scratch_folder(), save_original_format=False)  # accelerate renames nothing
    return accelerate.load_checkpoint_and_dispatch(model, folder, device_map, offload_folder=scratch_folder())


def by_dispatch(reference, place):
    device_map = offloading(reference, place)["device_map"]
    return accelerate.dispatch_model(copy.deepcopy(reference), device_map, offload_dir=scratch_folder())


ROUTES = {
    **{way: lambda reference, way=way: offloaded(reference, way) for way in WAYS},
    "cpu_offload": lambda reference: accelerate.cpu_offload(copy.deepcopy(reference), 0),
    "disk_offload": lambda reference: accelerate.disk_offload(copy.deepcopy(reference), scratch_folder(), 0),
    "dispatch_model": lambda reference: by_dispatch(reference, "disk"),
    "load_checkpoint_and_dispatch": lambda reference: by_checkpoint(reference, "disk"),
}


def digests(folder):
    return {path.name: hashlib.sha256(path.read_bytes()).digest() for path in Path(folder).iterdir()}


def assign(weight, values):
    weight.data = values


EDITS = [
    lambda weight: weight[3].zero_(),
    lambda weight: weight.data[2].copy_(torch.ones(32)),
    lambda weight: weight.view(-1)[::5].neg_(),
    lambda weight: weight.detach().mul_(2),
    lambda weight: nn.init.constant_(weight[:, :2], 0.1),
    lambda weight: torch.mul(weight, 0.75, out=weight.data),
    lambda weight: torch._foreach_add_([weight], 0.01),
    lambda weight: assign(weight, weight.detach() * 0.5),
    lambda weight: nn.Parameter(weight.data).add_(0.02),
]


@pytest.mark.parametrize("route", ROUTES)
def test_every_edit_is_kept_and_every_read_is_right(route):
    reference = tiny_model("llama")
    model = ROUTES[route](reference)
    weight, expected = (each.model.layers[1].mlp.down_proj.weight for each in (model, reference))
    assert is_off_gpu(weight) and is_on_disk(weight) == (route not in ("cpu", "pinned", "cpu_offload"))
    states = torch.randn(2, 32)
    for edit in EDITS:
        with torch.no_grad():
            edit(weight)
            edit(expected)
        torch.testing.assert_close(states @ weight.float().T.cpu(), states @ expected.T)
        assert_same_logits(model, reference)


@pytest.mark.parametrize("route", ROUTES)
def test_a_save_and_a_copy_from_inside_a_call(route):
    reference = tiny_model("mixtral", num_local_experts=8)
    model, taken = ROUTES[route](reference), []
    before = list(model.parameters())

    def take_and_interrupt(*_):
        assert all(now is earlier for now, earlier in zip(model.parameters(), before))
        taken.extend([type(model).from_pretrained(saved(model)), copy.deepcopy(model)])
        raise KeyboardInterrupt

    with model.model.layers[1].mlp.experts.act_fn.register_forward_hook(take_and_interrupt):
        with pytest.raises(KeyboardInterrupt):
            model(IDS[:, :1])
    for each in (*taken, model):
        torch.testing.assert_close(each.state_dict(), reference.state_dict(), rtol=0, atol=0, check_device=False)
    assert_same_logits(model, reference)


def test_weights_on_disk_stay_there_and_never_write_to_the_checkpoint():
    reference = tiny_model("llama")
    folder = saved(reference)
    before = digests(folder)
    model = type(reference).from_pretrained(folder, offload_folder=scratch_folder(), **offloading(reference, "disk"))
    for each in (model, reference):
        each.lm_head.weight.data.mul_(2)
    assert digests(folder) == before
    shutil.rmtree(folder)

    model = copy.deepcopy(model.bfloat16()).float()
    model.resize_token_embeddings(60)
    reference.bfloat16().float().resize_token_embeddings(60)
    assert is_on_disk(model.lm_head.weight) and is_on_disk(model.model.layers[2].mlp.up_proj.weight)
    torch.testing.assert_close(model(IDS).logits, reference(IDS).logits, rtol=1e-3, atol=1e-3)


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_model_on_disk_loads_runs_casts_and_saves_under_a_cap_on_ram():
    script = Path(__file__).parents[2] / "benchmarks" / "disk_memory.py"
    run = subprocess.run([sys.executable, script, "--layers", "32"], capture_output=True, text=True)
    assert run.returncode == 0 and "mixtral" in run.stdout, run.stdout + run.stderr


def test_experts_that_a_save_takes_apart_wait_on_disk():
    reference = tiny_model("mixtral")
    model = offloaded(reference, "disk")
    actual, expected = (revert_weight_conversion(each, each.state_dict()) for each in (model, reference))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)
    assert is_on_disk(actual["model.layers.1.block_sparse_moe.experts.1.w3.weight"])


def test_a_second_model_in_accelerates_offload_folder_harms_neither():
    references, folder = [tiny_model("llama", seed) for seed in (0, 1)], scratch_folder()
    models = [accelerate.disk_offload(copy.deepcopy(each), folder, 0) for each in references]
    for model, reference in zip(models, references):
        assert_same_logits(model, reference)


@pytest.mark.parametrize("way", WAYS)
def test_shards_of_a_weight_that_is_saved_in_several_parts(way):
    sizes = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
    reference = build("NomicBertModel", num_hidden_layers=2, pad_token_id=0, **sizes)
    model = reloaded(
        reference, device_map={"": 0, "layers": way.replace("pinned", "cpu")}, offload_pinned=way == "pinned"
    )
    model.save_pretrained(folder := scratch_folder(), max_shard_size="10KB")
    torch.testing.assert_close(type(model).from_pretrained(folder).state_dict(), reference.state_dict())


@pytest.mark.parametrize("way", WAYS)
def test_peft_leaves_the_map_the_values_and_the_checkpoint_alone(way, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    reference = tiny_model("llama", seed=1)
    tiny_model("llama").save_pretrained("base")
    adapter = saved(peft.get_peft_model(tiny_model("llama"), ADAPTERS["lora"]()))
    before = digests("base")
    base = type(reference).from_pretrained("base", **offloading(reference, way))
    base.load_state_dict(reference.state_dict())

    model = peft.PeftModel.from_pretrained(base, adapter)
    reference = peft.PeftModel.from_pretrained(reference, adapter)
    assert base.hf_device_map == offloading(tiny_model("llama"), way)["device_map"]
    assert is_off_gpu(base.lm_head.weight) and digests("base") == before
    assert_same_logits(model, reference)
    embedded = base.get_input_embeddings()(IDS.to(0))
    torch.testing.assert_close(embedded.cpu(), reference.get_input_embeddings()(IDS), rtol=1e-3, atol=1e-3)
    assert {weight.device.type for weight in model.cpu().parameters()} == {"cpu"}
    torch.testing.assert_close(model(IDS).logits, reference(IDS).logits)


def test_a_wrapper_that_accelerate_has_offloaded():
    reference = peft.get_peft_model(tiny_model("llama"), ADAPTERS["lora"]())
    model = accelerate.cpu_offload(copy.deepcopy(reference), 0)
    assert all(weight.is_cpu for weight in model.parameters()) and model.device == torch.device("cuda:0")
    assert_same_logits(model, reference)
    torch.testing.assert_close(model.cpu()(IDS).logits, reference(IDS).logits)


def test_accelerate_offloads_any_other_model_as_ever():
    assert accelerate.cpu_offload(nn.Sequential(nn.Linear(2, 2)), 0)[0].weight.is_meta


@pytest.mark.parametrize("start", ["cpu", "cuda:0"])
def test_removing_the_hooks_of_cpu_offload_puts_the_model_back(start):
    reference = tiny_model("llama")
    model = accelerate.cpu_offload(copy.deepcopy(reference).to(start), 0)
    assert model.lm_head.weight.is_cpu
    remove_hook_from_module(model, recurse=True)
    assert {tensor.device for tensor in [*model.parameters(), *model.buffers()]} == {torch.device(start)}
    torch.testing.assert_close(model(IDS.to(start)).logits.cpu(), reference(IDS).logits, rtol=1e-3, atol=1e-3)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("is_pinned", [False, True])
def test_offloaded_weights_compute_on_the_gpu_with_the_lowest_index(is_pinned):
    device_map = {"model.embed_tokens": "cuda:1", "model.layers.1": "cpu", "": "cuda:0"}
    model = reloaded(tiny_model("llama"), device_map=device_map, offload_pinned=is_pinned)
    assert model.model.layers[1].mlp(torch.ones(1, 16, device=1)).device == torch.device("cuda:0")
    assert model.hf_device_map == device_map


class Kernel(nn.Module):
    """Takes its weights as a Triton kernel does: unseen by torch's functions, so they must be beside the input."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.linspace(0.5, 3, 16))
        self.inner = nn.Linear(16, 16)
        self.calls = 0

    @force_accelerate_hooks("inner")
    def forward(self, states):
        assert self.scale.device == self.inner.weight.device == states.device
        self.calls += 1
        self.scale.data.clamp_(max=2 - self.calls / 10)
        self.inner.bias.data = self.inner.bias.data / 2
        return nn.functional.linear(states * self.scale, self.inner.weight, self.inner.bias)


@pytest.mark.parametrize("place", ["cpu", "disk"])
def test_a_kernel_gets_weights_on_the_gpu_and_what_its_forward_changes_is_kept(place):
    reference = tiny_model("llama")
    reference.model.norm = Kernel()
    model = copy.deepcopy(reference).set_device_map({"": 0, "model.norm": place}, offload_folder=scratch_folder())
    for _ in range(2):
        assert_same_logits(model, reference)
    assert model.model.norm.calls == 2 and model.model.norm.scale.is_cpu
    torch.testing.assert_close(model.model.norm.state_dict(), reference.model.norm.state_dict())


def kernelize(module):
    def forward(self, states):
        assert self.weight.device == states.device
        return states @ self.weight.T

    with keep_accelerate_hooks(module):
        module.forward = types.MethodType(forward, module)


LATER_CHANGES = {"kernelize": kernelize, "append": lambda module: add_hook_to_module(module, ModelHook(), append=True)}


@pytest.mark.parametrize("change,way", matrix(LATER_CHANGES, ["cpu", "disk"]))
def test_a_module_still_fetches_after_its_forward_or_hook_is_replaced(change, way):
    reference = tiny_model("llama")
    model, states = offloaded(reference, way), torch.randn(2, 16)
    LATER_CHANGES[change](model.lm_head)
    add_hook_to_module(model, ModelHook(), append=True)
    torch.testing.assert_close(model.lm_head(states).cpu(), reference.lm_head(states), rtol=1e-3, atol=1e-3)
    assert_same_logits(model, reference)


def test_the_nets_off_switch_leaves_offloading_working(monkeypatch):
    monkeypatch.setenv("TRANSFORMERS_DEVICE_SAFETY_NET", "0")
    reference = tiny_model("llama")
    assert_same_logits(offloaded(reference, "cpu"), reference)


def test_a_pinned_encoder_gets_no_net_from_generate():
    model = offloaded(tiny_model("t5"), "pinned")
    model.generate(IDS, max_new_tokens=1)
    assert not has_net(model.encoder)


def homes(model):
    return {name: (weight.device, is_off_gpu(weight), is_on_disk(weight)) for name, weight in model.named_parameters()}


@pytest.mark.parametrize("way,source", matrix(WAYS, ["cpu", "cuda:0", "own"]))
def test_assigned_weights_go_where_the_old_ones_were(way, source):
    model, other = offloaded(tiny_model("llama"), way), tiny_model("llama", seed=1)
    before, reference = homes(model), tiny_model("llama", seed=int(source != "own"))
    model.load_state_dict(
        model.state_dict() if source == "own" else other.to(source).state_dict(keep_vars=True), assign=True
    )
    assert homes(model) == before
    assert len({weight.device for weight in other.parameters()}) == 1
    assert_same_logits(model, reference)
    model(IDS, labels=IDS).loss.backward()
    assert is_off_gpu(model.lm_head.weight.grad)


def test_weights_in_ram_do_not_depend_on_the_checkpoint():
    reference = tiny_model("llama")
    folder = saved(reference)
    model = type(reference).from_pretrained(folder, **offloading(reference, "cpu"))
    shutil.copyfile(f"{saved(tiny_model('llama', seed=1))}/model.safetensors", f"{folder}/model.safetensors")
    assert_same_logits(model, reference)


def test_a_merge_on_disk_writes_new_files_and_a_trained_head_stays_in_ram():
    reference = tiny_model("llama")
    model = reloaded(reference, device_map={"": 0, "model.layers": "disk", "lm_head": "cpu"})
    before, weight = homes(model), model.model.layers[1].self_attn.v_proj.weight
    mapping, values = weight.detach(), weight.detach().clone()
    for each in (model, reference):
        torch.manual_seed(0)
        adapted = peft.get_peft_model(each, ADAPTERS["own_head"]())
        adapted(IDS, labels=IDS).loss.backward()
        torch.optim.SGD(adapted.parameters(), lr=0.01).step()
        adapted.merge_and_unload()
    assert homes(model) == before
    assert torch.equal(mapping, values) and not torch.equal(weight, values)  # an edited page would stay in RAM
    assert_same_logits(model, reference)


@pytest.mark.parametrize("way", WAYS)
def test_functional_gradients(way):
    def gradients(model):
        def loss(weights):
            return torch.func.functional_call(model, weights, IDS.to(model.device)).logits.square().mean()

        return torch.func.grad(loss)({name: weight.detach() for name, weight in model.named_parameters()})

    reference = tiny_model("llama", attn_implementation="eager")
    model = reloaded(reference, attn_implementation="eager", **offloading(reference, way))
    torch.testing.assert_close(gradients(model), gradients(reference), rtol=1e-3, atol=1e-4, check_device=False)


def test_the_map_of_a_pinned_model_stays_true_when_accelerate_leaves_it_in_ram():
    model = accelerate.dispatch_model(offloaded(tiny_model("llama"), "pinned"), {"": 0})
    assert is_off_gpu(model.lm_head.weight) and model.hf_device_map["lm_head"] == "cpu"


def test_the_first_model_of_its_class_is_plain_once_gathered():
    class Model(type(tiny_model("llama"))):
        def forward(self, input_ids):
            return super().forward(input_ids)

    model = Model(tiny_model("llama").config).set_device_map({"model": 0, "lm_head": "cpu"})
    assert "forward" not in vars(model.set_device_map(0))
