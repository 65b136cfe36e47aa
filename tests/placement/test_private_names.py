"""What we rely on in torch, accelerate and PEFT that they do not promise. A change there fails here, by name."""

import functools
import importlib

import pytest
import torch
from accelerate import dispatch_model
from accelerate.hooks import AlignDevicesHook, add_hook_to_module, remove_hook_from_module
from torch import nn
from torch.overrides import TorchFunctionMode

from transformers.placement.peft_guard import REDISPATCHING_FUNCTIONS
from transformers.placement.takeover import ATTACHING_FUNCTIONS


@pytest.mark.parametrize(
    "name",
    [
        "torch.overrides:_get_current_function_mode",
        "torch.overrides:_get_current_function_mode_stack",
        "torch.overrides:_pop_mode_temporarily",
        "torch.overrides:_push_mode",
        "torch.overrides:_pop_mode",
        "torch:Tensor._base",
        "torch:Tensor._version",
        "torch:_C._nn._parse_to",
        "torch:ops.aten.add_.Tensor._schema",
        "torch._ops:OpOverloadPacket.overloads",
        "torch:_fused_sdp_choice",
        "torch.cuda._utils:_get_gpu_runtime_library",
        "torch.utils._python_dispatch:_disable_current_modes",
        "torch:_C.DisableTorchFunctionSubclass",
        "torch:_C._storage_Use_Count",
        "torch:UntypedStorage._cdata",
        "torch:Tensor._make_wrapper_subclass",
        "torch:_C._are_functorch_transforms_active",
        "torch:_C._autograd._saved_tensors_hooks_is_enabled",
        "torch:_C._autograd._top_saved_tensors_default_hooks",
        "torch._C._dynamo.eval_frame:set_code_exec_strategy",
        "torch._C._dynamo.eval_frame:_FrameExecStrategy",
        "torch._C._dynamo.eval_frame:_FrameAction.SKIP",
        "torch.utils._python_dispatch:is_traceable_wrapper_subclass",
        "torch.nn.modules.module:_global_forward_hooks",
        "torch.nn.modules.module:_global_forward_pre_hooks",
        "torch.utils._pytree:tree_leaves",
        "torch.utils._pytree:tree_flatten",
        "torch.utils._pytree:tree_unflatten",
        "torch.utils._pytree:tree_map_only",
        "torch:_C._functorch.is_functorch_wrapped_tensor",
        "torch:Tensor._post_accumulate_grad_hooks",
        "torch.utils._device:_device_constructors",
        # We wrap these:
        "torch.optim:Optimizer._process_value_according_to_param_policy",
        "peft.tuners.tuners_utils:onload_layer",
        "peft.peft_model:map_cache_to_layer_device_map",
        "peft.peft_model:PeftModelForSequenceClassification._prefix_tuning_forward",
        "peft.utils.other:AuxiliaryTrainingWrapper._create_new_hook",
        *(f"accelerate.big_modeling:{name}" for name in ATTACHING_FUNCTIONS),
        *(f"{module}:{name}" for module, names in REDISPATCHING_FUNCTIONS.items() for name in names),
        # Of the simulated GPUs and the benchmark alone:
        "torch:_C._functorch.get_unwrapped",
        "torch.utils._device:CURRENT_DEVICE",
        "torch.utils.checkpoint:_allowed_determinism_checks_to_fns",
        "torch.utils._python_dispatch:TorchDispatchMode",
        "torch:_C._is_torch_function_enabled",
        "torch:_C._DisableAutocast",
    ],
)
def test_name_exists(name):
    module, path = name.split(":")
    *parents, last = path.split(".")
    assert hasattr(functools.reduce(getattr, parents, importlib.import_module(module)), last)


def test_module_keeps_its_parts_in__modules__parameters_and__buffers():
    norm = nn.BatchNorm1d(1)
    assert nn.Sequential(norm)._modules == {"0": norm}
    assert "weight" in norm._parameters and "running_mean" in norm._buffers


def test_a_move_reaches__apply_with_a_function_named_after_it():
    class Names(nn.Module):
        def _apply(self, function):
            return function.__qualname__.partition(".<locals>")[0]

    assert (Names().to("cpu"), Names().cpu()) == ("Module.to", "Module.cpu")


def test_a_mode_sees_attribute_reads_as__get__():
    class Names(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func.__name__, func.__self__.__name__

    tensor = torch.ones(1, 1)
    with Names():
        seen = tensor.T
    assert seen == ("__get__", "T")


def test_a_hook_is__hf_hook_and_calls__old_forward():
    module, hook = nn.Identity(), AlignDevicesHook("cpu")
    add_hook_to_module(module, hook)
    module._old_forward = lambda _: "replaced"
    assert module._hf_hook is hook and module(0) == "replaced"
    assert {"execution_device", "offload", "weights_map", "place_submodules"} <= vars(hook).keys()
    assert add_hook_to_module(module, AlignDevicesHook(), append=True)._hf_hook.hooks[0] is hook


def test_removing_a_hook_deletes_what_has__accelerate_added_attribute():
    module = nn.Identity()
    module.extra = functools.partial(print)
    module.extra._accelerate_added_attribute = True
    assert not hasattr(remove_hook_from_module(module), "extra")


def test_dispatch_model_assigns_hf_device_map_after_the_hooks():
    hooked = []

    class Model(nn.Sequential):
        hf_device_map = property(fset=lambda self, _: hooked.append(hasattr(self[0], "_hf_hook")))

    dispatch_model(Model(nn.Linear(1, 1)), {"0": "cpu"}, force_hooks=True)
    assert hooked == [True]
