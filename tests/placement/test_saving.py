"""A save into a folder that holds a checkpoint ends with the old one or the new one, whole, and harms nothing else."""

import builtins
import errno
import importlib
import inspect
import itertools
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
from huggingface_hub import ModelCard
from peft import LoraConfig
from safetensors.torch import load_file, save_file

from transformers import AutoModelForCausalLM, LlamaForCausalLM, PreTrainedModel, modeling_utils

from ..placement_utils import shallow_model


pytestmark = pytest.mark.cpu_only

# The values of `max_shard_size` for one file, two shards and three.
ONE, TWO, THREE = "1GB", "16KB", "11KB"
FULL_DISK = OSError(errno.ENOSPC, "No space left on device")
FILE_OPERATIONS = [
    *((os, name) for name in ("mkdir", "listdir", "replace", "rename", "remove", "unlink", "rmdir", "chmod")),
    (modeling_utils, "safe_save_file"),
    (builtins, "open"),
]


def version(number):
    """Two versions differ in their weights, their config and their generation config."""
    model = shallow_model("llama", seed=number, rms_norm_eps=1e-6 * (number + 1))
    model.generation_config.max_new_tokens = 10 + number
    return model


def with_adapter(seed):
    model = version(0)
    torch.manual_seed(seed)
    model.add_adapter(LoraConfig(target_modules="all-linear", lora_alpha=seed, init_lora_weights=False))
    return model


def contents(folder):
    """The bytes of each file at any depth, and `None` for each subfolder."""
    paths = Path(folder).rglob("*")
    return {str(path.relative_to(folder)): path.read_bytes() if path.is_file() else None for path in paths}


def assert_loads_as(folder, model, **options):
    loaded = LlamaForCausalLM.from_pretrained(folder, **options)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert loaded.config.rms_norm_eps == model.config.rms_norm_eps
    assert loaded.generation_config.max_new_tokens == model.generation_config.max_new_tokens


@pytest.fixture
def folder(tmp_path):
    """Holds version 0 in three shards."""
    version(0).save_pretrained(tmp_path / "checkpoint", max_shard_size=THREE)
    assert (tmp_path / "checkpoint" / "model-00003-of-00003.safetensors").exists()
    return tmp_path / "checkpoint"


@pytest.fixture
def fresh_save(tmp_path_factory):
    """Returns the files that a save gives in an empty folder."""

    def save(model, **options):
        empty = tmp_path_factory.mktemp("fresh")
        model.save_pretrained(empty, **options)
        return contents(empty)

    return save


@contextmanager
def failing_operation(position, error, when):
    """Raises `error` "before" or "after" the file operation at `position`. Yields the operations so far."""
    operations = []

    def failing(function):
        def call(*args, **kwargs):
            is_due = len(operations) == position
            operations.append(function.__name__)
            if is_due and when == "before":
                raise error
            result = function(*args, **kwargs)
            if is_due:
                raise error
            return result

        return call

    with pytest.MonkeyPatch.context() as patch:
        for owner, name in FILE_OPERATIONS:
            patch.setattr(owner, name, failing(getattr(owner, name)))
        yield operations


class TestFailedSave:
    @pytest.mark.parametrize(
        ("error", "when", "shard_size"),
        [
            (KeyboardInterrupt(), "before", THREE),
            (KeyboardInterrupt(), "after", THREE),
            (KeyboardInterrupt(), "after", ONE),
            (FULL_DISK, "before", TWO),
        ],
    )
    def test_a_fault_at_any_file_operation_leaves_one_whole_checkpoint(
        self, folder, fresh_save, error, when, shard_size
    ):
        model = version(1)
        old = contents(folder)
        new = fresh_save(model, max_shard_size=shard_size)
        outcomes = []
        for position in itertools.count():
            copy = shutil.copytree(folder, folder.with_name(f"copy-{position}"))
            has_raised = False
            with failing_operation(position, error, when) as operations:
                try:
                    model.save_pretrained(copy, max_shard_size=shard_size)
                except type(error):
                    has_raised = True
            left = contents(copy)
            assert left in ([old, new] if has_raised else [new]), (position, operations, sorted(left))
            outcomes.append(left == new)
            if position >= len(operations):
                break
        assert set(outcomes) == {False, True}

    def test_a_conversion_error_keeps_the_checkpoint(self, folder):
        with mock.patch.object(modeling_utils, "revert_weight_conversion", side_effect=ValueError("no way back")):
            with pytest.raises(ValueError, match="no way back"):
                version(1).save_pretrained(folder)
        assert_loads_as(folder, version(0))

    def test_a_failed_adapter_save_keeps_the_adapter(self, tmp_path):
        with_adapter(1).save_pretrained(tmp_path)
        old = contents(tmp_path)
        with mock.patch.object(modeling_utils, "safe_save_file", side_effect=FULL_DISK), pytest.raises(OSError):
            with_adapter(2).save_pretrained(tmp_path)
        assert contents(tmp_path) == old

    def test_files_that_cannot_be_put_back_are_kept_and_named(self, folder):
        old = contents(folder)
        replace = os.replace

        def nothing_gets_in(source, target):
            if Path(target).parent == folder:
                raise FULL_DISK
            replace(source, target)

        with mock.patch("os.replace", nothing_gets_in), mock.patch("logging.Logger.error") as log:
            with pytest.raises(OSError):
                version(1).save_pretrained(folder)
        (kept,) = folder.glob("*/old")
        assert contents(kept) == old
        assert str(kept) in log.call_args.args[0]

    def test_no_moment_of_a_save_shows_an_index_with_mixed_shards(self, folder, fresh_save):
        """A killed process leaves the folder as it is at such a moment."""
        old = contents(folder)
        new = fresh_save(version(1), max_shard_size=THREE)
        moments = []
        replace = os.replace

        def watched(source, target):
            replace(source, target)
            moments.append({path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()})

        with mock.patch("os.replace", watched):
            version(1).save_pretrained(folder, max_shard_size=THREE)
        assert len(moments) == len(old) + len(new)
        assert all(files in (old, new) for files in moments if "model.safetensors.index.json" in files)

    def test_a_folder_with_the_name_of_a_file_is_kept(self, folder):
        (folder / "model.safetensors").mkdir()
        (folder / "model.safetensors" / "notes.txt").write_text("mine")
        old = contents(folder)
        with pytest.raises(IsADirectoryError):
            version(1).save_pretrained(folder)
        assert contents(folder) == old


class TestGoodSave:
    @pytest.mark.parametrize("variant", [None, "fp16"])
    @pytest.mark.parametrize(("first", "second"), [(ONE, THREE), (THREE, ONE)])
    def test_only_the_earlier_weights_of_its_variant_go(self, tmp_path, fresh_save, variant, first, second):
        for other in {None, "fp16", "fp16.ema"} - {variant}:
            version(2).save_pretrained(tmp_path, variant=other, max_shard_size=TWO)
        for name in ("tokenizer.json", "model_backup-00001-of-00002.safetensors"):
            (tmp_path / name).write_text("mine")
        others = contents(tmp_path)
        version(0).save_pretrained(tmp_path, variant=variant, max_shard_size=first)

        version(1).save_pretrained(tmp_path, variant=variant, max_shard_size=second)

        assert contents(tmp_path) == others | fresh_save(version(1), variant=variant, max_shard_size=second)
        assert_loads_as(tmp_path, version(1), variant=variant)

    def test_an_earlier_distributed_checkpoint_goes(self, tmp_path):
        save_file(version(0).state_dict(), tmp_path / "shard-00001-model-00001-of-00001.safetensors")
        version(1).save_pretrained(tmp_path)
        assert [path.name for path in tmp_path.glob("*.safetensors")] == ["model.safetensors"]
        assert_loads_as(tmp_path, version(1))

    def test_an_adapter_replaces_the_adapter_and_not_its_base(self, folder):
        base = contents(folder)
        with_adapter(1).save_pretrained(folder)
        with_adapter(2).save_pretrained(folder, max_shard_size="1KB")
        assert contents(folder).items() >= base.items()
        assert_loads_as(folder, with_adapter(2))

    def test_open_and_mapped_files_keep_their_values(self, folder):
        old = contents(folder)
        mapped = {name: value for path in folder.glob("*.safetensors") for name, value in load_file(path).items()}
        opened = {name: open(folder / name, "rb") for name in old}
        version(1).save_pretrained(folder, max_shard_size=THREE)
        for name, file in opened.items():
            with file:
                assert file.read() == old[name]
        torch.testing.assert_close(mapped, version(0).state_dict(), rtol=0, atol=0)

    def test_a_model_on_disk_saves_into_its_own_folder(self, folder, tmp_path):
        device_map = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.norm", "lm_head"], "cpu")
        device_map |= {"model.rotary_emb": "cpu", "model.layers.1": "disk"}
        model = LlamaForCausalLM.from_pretrained(folder, device_map=device_map, offload_folder=tmp_path / "offload")
        model.save_pretrained(folder)
        assert_loads_as(folder, version(0))

    def test_links_are_replaced_and_their_targets_kept(self, folder, tmp_path):
        blobs = contents(folder)
        snapshot = tmp_path / "snapshot"
        snapshot.mkdir()
        for name in blobs:
            (snapshot / name).symlink_to(Path("..") / folder.name / name)
        version(1).save_pretrained(snapshot, max_shard_size=THREE)
        assert contents(folder) == blobs
        assert_loads_as(snapshot, version(1))

    @pytest.mark.parametrize("path", [".", "../checkpoint/", Path("../link")])
    def test_the_folder_stays_and_nothing_is_made_beside_it(self, folder, fresh_save, monkeypatch, path):
        """It may be a mount point, or the working directory."""
        (folder.parent / "link").symlink_to(folder)
        monkeypatch.chdir(folder)
        before = (folder.stat().st_ino, folder.parent.stat().st_mtime_ns)
        version(1).save_pretrained(path)
        assert (folder.stat().st_ino, folder.parent.stat().st_mtime_ns) == before
        assert contents(folder) == fresh_save(version(1))

    def test_permissions_are_those_of_a_plain_save(self, folder, tmp_path):
        version(1).save_pretrained(tmp_path / "fresh")
        expected = {path.name: path.stat().st_mode for path in (tmp_path / "fresh").iterdir()}
        (folder / "config.json").chmod(0o660)
        expected["config.json"] = (folder / "config.json").stat().st_mode
        version(1).save_pretrained(folder)
        assert {path.name: path.stat().st_mode for path in folder.iterdir()} == expected

    def test_custom_code_saves_into_the_folder_that_defines_it(self, folder, monkeypatch):
        source = "import transformers\n\nclass OwnModel(transformers.LlamaForCausalLM):\n    pass\n"
        (folder / "modeling_own.py").write_text(source)
        monkeypatch.syspath_prepend(folder)
        model_class = importlib.import_module("modeling_own").OwnModel
        model_class.register_for_auto_class(AutoModelForCausalLM)
        model = model_class(version(1).config)
        model.save_pretrained(folder)
        assert (folder / "modeling_own.py").read_text() == source
        assert "modeling_own.OwnModel" in (folder / "config.json").read_text()
        assert_loads_as(folder, model)

    def test_a_config_may_save_into_a_subfolder(self, folder):
        model = version(1)
        (folder / "parts").mkdir()
        (folder / "parts" / "notes.txt").write_text("mine")
        save_config = model.config.save_pretrained
        with mock.patch.object(type(model.config), "save_pretrained", lambda _, to: save_config(f"{to}/parts")):
            model.save_pretrained(folder)
        assert sorted(os.listdir(folder / "parts")) == ["config.json", "notes.txt"]
        assert not (folder / "model.safetensors.index.json").exists()


class TestCallers:
    def test_an_override_sees_the_real_folder_and_the_new_files(self, folder):
        class Listing(LlamaForCausalLM):
            def save_pretrained(self, save_directory, *args, **kwargs):
                super().save_pretrained(save_directory, *args, **kwargs)
                return sorted(os.listdir(save_directory))

        names = Listing(version(1).config).save_pretrained(save_directory=folder)
        assert names == ["config.json", "generation_config.json", "model.safetensors"]
        method = PreTrainedModel.save_pretrained
        assert list(inspect.signature(method).parameters)[:3] == ["self", "save_directory", "is_main_process"]
        assert "Save a model and its configuration file" in method.__doc__

    @pytest.mark.parametrize("case", ["new folder", "empty folder", "not the main process", "distributed checkpoint"])
    def test_only_a_save_that_replaces_files_is_staged(self, folder, tmp_path, case):
        (tmp_path / "empty").mkdir()
        path, options = {
            "new folder": (tmp_path / "new", {}),
            "empty folder": (tmp_path / "empty", {}),
            "not the main process": (folder, {"is_main_process": False}),
            "distributed checkpoint": (folder, {"distributed_checkpoint": True}),
        }[case]
        model = version(1)
        with (
            mock.patch.object(model, "save_distributed_checkpoint"),
            mock.patch("os.replace", wraps=os.replace) as spy,
        ):
            model.save_pretrained(path, **options)
            assert not spy.called
            model.save_pretrained(path)
            assert spy.called

    def test_other_ranks_are_released_when_the_new_files_are_in(self, folder, fresh_save):
        model = version(1)
        seen = []
        model.barrier_after_gathered_checkpoint_save = lambda _: seen.append(contents(folder))
        model.save_pretrained(folder)
        assert seen == [fresh_save(version(1))]

    def test_savers_take_turns(self, folder, fresh_save):
        models = [version(number) for number in (1, 2, 3)]
        sizes = [ONE, TWO, THREE]
        candidates = [fresh_save(model, max_shard_size=size) for model, size in zip(models, sizes)]
        meeting = threading.Barrier(len(models))
        replace = os.replace

        def in_step(source, target):
            """Savers that are free to rename at the same time do so."""
            try:
                meeting.wait(timeout=1)
            except threading.BrokenBarrierError:
                pass
            replace(source, target)

        with mock.patch("os.replace", in_step), ThreadPoolExecutor(len(models)) as pool:
            list(pool.map(lambda model, size: model.save_pretrained(folder, max_shard_size=size), models, sizes))
        assert contents(folder) in candidates


class TestPush:
    @pytest.fixture
    def hub(self):
        api = mock.Mock()
        with (
            mock.patch.object(modeling_utils, "hf_api", return_value=api),
            mock.patch("transformers.utils.hub.hf_api", return_value=api),
            mock.patch.object(modeling_utils, "create_and_tag_model_card", return_value=ModelCard("new card")),
        ):
            yield api

    def test_it_uploads_the_new_files_to_the_repository_of_the_folder_s_name(self, folder, tmp_path, fresh_save, hub):
        (folder / "private.txt").write_text("mine")
        (tmp_path / "blob").write_text("old card")
        (folder / "README.md").symlink_to(tmp_path / "blob")
        version(1).save_pretrained(folder, push_to_hub=True)
        operations = hub.create_commit.call_args.kwargs["operations"]
        uploaded = {each.path_in_repo: Path(each.path_or_fileobj).read_bytes() for each in operations}
        assert uploaded.pop("README.md").endswith(b"new card")
        assert uploaded == fresh_save(version(1))
        assert hub.create_repo.call_args.args == ("checkpoint",)
        assert (tmp_path / "blob").read_text() == "old card"

    def test_a_failed_upload_keeps_the_new_checkpoint(self, tmp_path, hub):
        version(0).save_pretrained(tmp_path)
        hub.create_commit.side_effect = ConnectionError
        with pytest.raises(ConnectionError):
            version(1).save_pretrained(tmp_path, push_to_hub=True, max_shard_size=THREE)
        assert_loads_as(tmp_path, version(1))
