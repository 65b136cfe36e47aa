import unittest

import pytest
import torch
from parameterized import parameterized
from peft import LoraConfig, get_peft_model
from torch.utils.checkpoint import checkpoint as recomputed

from transformers import Trainer, TrainerCallback, TrainingArguments, set_seed
from transformers.testing_utils import require_torch_multi_gpu

from ..placement_utils import placed, placement_map, reloaded, scratch_folder, tiny_inputs, tiny_model


def fine_tune(model, folder, checkpoint=None):
    """The losses, and the adapter that training leaves."""
    set_seed(0)
    tuned = get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj", "down_proj"], task_type="CAUSAL_LM"))
    rows = [{"input_ids": ids, "labels": ids} for ids in tiny_inputs(model, 4)["input_ids"]]
    settings = {"max_steps": 3, "learning_rate": 0.01, "logging_steps": 1, "report_to": "none"}
    arguments = TrainingArguments(folder, per_device_train_batch_size=2, disable_tqdm=True, save_steps=1, **settings)
    arguments._n_gpu = 1  # or a model on one GPU would be copied to all of them
    trainer = Trainer(tuned, arguments, train_dataset=rows)
    trainer.train(resume_from_checkpoint=checkpoint)
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return losses, {name: weight.cpu() for name, weight in tuned.named_parameters() if weight.requires_grad}


@require_torch_multi_gpu
class LoraFineTuningTest(unittest.TestCase):
    @parameterized.expand(["split", "cut"])
    def test_equals_one_gpu(self, placement):
        model = tiny_model("llama")
        folder = scratch_folder()
        _, adapter = expected = fine_tune(placed(model, "cuda:0"), scratch_folder())
        whole_run = fine_tune(placed(model, placement), folder)
        resumed = fine_tune(placed(model, placement), scratch_folder(), checkpoint=f"{folder}/checkpoint-1")
        torch.testing.assert_close([whole_run, resumed], [expected] * 2, rtol=1e-3, atol=1e-4)
        self.assertTrue(all(weight.any() for weight in adapter.values()))


class Preference(Trainer):
    """As TRL's trainers: it calls the parts of the model itself, and compares with another model."""

    def compute_loss(self, model, inputs, return_outputs=False, **_):
        ids = inputs["input_ids"]

        def chosen(states):
            return model.lm_head(states).log_softmax(-1).gather(-1, ids[..., None])

        own = recomputed(chosen, model.model(ids).last_hidden_state, use_reentrant=False)
        other = self.ref_model.lm_head(self.ref_model.model(ids).last_hidden_state).detach()
        loss = ((own - other.log_softmax(-1).gather(-1, ids[..., None])) * (ids > 9)[..., None]).square().mean()
        return (loss, {"logits": own}) if return_outputs else loss


def own_losses(model, reference, **settings):
    rows = [{"input_ids": ids, "labels": ids} for ids in tiny_inputs(model, 4)["input_ids"]]
    settings |= {"max_steps": 2, "learning_rate": 0.01, "logging_steps": 1, "report_to": "none"}
    arguments = TrainingArguments(scratch_folder(), per_device_train_batch_size=2, save_strategy="no", **settings)
    if all(weight.device == torch.device(0) for weight in model.parameters()):
        arguments._n_gpu = 1
    trainer = Preference(
        model,
        arguments,
        train_dataset=rows,
        preprocess_logits_for_metrics=lambda logits, labels: logits[..., 0] * labels,
        compute_metrics=lambda result: {"sum": float(result.predictions.sum())},
    )
    trainer.ref_model = reference
    trainer.train()
    trainer.evaluate(rows)
    return [row[key] for row in trainer.state.log_history for key in ("loss", "eval_loss", "eval_sum") if key in row]


@require_torch_multi_gpu
class OwnLossTest(unittest.TestCase):
    def setUp(self):
        self.model, self.reference = tiny_model("llama"), tiny_model("llama", seed=1)

    def losses(self, model, reference, **settings):
        return own_losses(placed(self.model, model), placed(self.reference, reference), **settings)

    @parameterized.expand(
        [("split", "cuda:0"), ("cut", "split"), ("cuda:0", "split"), ({"": 2, "lm_head": 1}, "offloaded")]
    )
    def test_equals_one_gpu(self, model, reference):
        expected = self.losses("cuda:0", "cuda:0")
        self.assertEqual(len(expected), 4)
        torch.testing.assert_close(self.losses(model, reference), expected, rtol=1e-3, atol=1e-4)

    def test_full_evaluation_in_half_precision_keeps_the_split(self):
        split = placed(self.model, {"": 1, "lm_head": 0})
        own_losses(split, placed(self.reference, "cuda:0"), bf16_full_eval=True)
        self.assertEqual(
            {(weight.device.index, weight.dtype) for weight in split.parameters()},
            {(0, torch.bfloat16), (1, torch.bfloat16)},
        )

    @parameterized.expand([(False,), (True,)])
    def test_an_offloaded_model_is_not_copied_to_every_gpu(self, pinned):
        model = reloaded(self.model, device_map=placement_map(self.model, "offloaded"), offload_pinned=pinned)
        self.assertEqual(Trainer(model, TrainingArguments(scratch_folder(), report_to="none")).args.n_gpu, 1)


class MovingAverage(TrainerCallback):
    """As TRL's callback that keeps a reference model near the policy."""

    def __init__(self, average):
        self.average = average

    def on_step_end(self, args, state, control, model, **_):
        for average, weight in zip(self.average.parameters(), model.parameters()):
            average.data.mul_(0.5).add_(weight.data, alpha=0.5)


@require_torch_multi_gpu
class CallbackTest(unittest.TestCase):
    def averaged(self, placement, average_placement):
        model = placed(tiny_model("llama"), placement)
        average = placed(tiny_model("llama", seed=1), average_placement)
        ids = tiny_inputs(model, 2)["input_ids"]
        arguments = TrainingArguments(scratch_folder(), max_steps=2, save_strategy="no", report_to="none")
        arguments._n_gpu = 1
        rows = [{"input_ids": row, "labels": row} for row in ids]
        Trainer(model, arguments, train_dataset=rows, callbacks=[MovingAverage(average)]).train()
        return average(ids.to(average.device)).logits.cpu()

    @parameterized.expand([("split", "cut"), ("split", "offloaded"), ("cuda:0", "disk"), ("cuda:0", {"": 1})])
    def test_equals_one_gpu(self, placement, average_placement):
        expected = self.averaged("cuda:0", "cuda:0")
        torch.testing.assert_close(self.averaged(placement, average_placement), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.native
def test_a_compiled_model_trains_under_the_net():
    def losses(device_map, **settings):
        model = reloaded(tiny_model("llama", num_hidden_layers=2), device_map=device_map)
        model.model.layers[0].requires_grad_(False)
        rows = [{"input_ids": ids, "labels": ids} for ids in tiny_inputs(model, 2)["input_ids"]]
        arguments = TrainingArguments(
            scratch_folder(), max_steps=2, use_cpu=True, save_strategy="no", report_to="none", **settings
        )
        return Trainer(model, arguments, train_dataset=rows).train().training_loss

    compiled = losses({"": "cpu", "model.layers.0": "disk"}, torch_compile_backend="eager")
    assert compiled == pytest.approx(losses("cpu"), rel=1e-4)
