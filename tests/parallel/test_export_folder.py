"""Replacing an export: whenever it stops, the folder never loads as a mix, and the earlier export is not lost."""

import itertools
import shutil
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from transformers import LlamaForCausalLM

from ringspan_patches.parallel.export.folder import replacing
from tests.parallel.test_export import assert_same_files, files
from tests.support.breadth import slow
from tests.support.models import tiny_model

ONE, FEW, MANY = "1GB", "60KB", "30KB"


def save(folder, value, size, **options):
    model = tiny_model(rms_norm_eps=value / 8)
    for weight in model.parameters():
        torch.nn.init.constant_(weight, value)
    model.save_pretrained(folder, max_shard_size=size, **options)


def values_loaded(folder):
    """With a config of the caller's own too, which needs no config.json."""
    with suppress(OSError):
        model = LlamaForCausalLM.from_pretrained(
            folder, config=None if (folder / "config.json").exists() else tiny_model().config
        )
        in_config = {model.config.rms_norm_eps * 8} if (folder / "config.json").exists() else set()
        return {weight.flatten()[0].item() for weight in model.parameters()} | in_config
    return set()


def replace(folder, source):
    with replacing(folder) as staging:
        shutil.copytree(source, staging, dirs_exist_ok=True)


@pytest.mark.parametrize(("old", "new"), [(FEW, FEW), slow(ONE, FEW), slow(MANY, ONE)])
def test_stopping_at_any_rename(tmp_path, old, new):
    for name, value, size in ("old", 1, old), ("new", 2, new):
        save(tmp_path / name, value, size)
    rename = Path.rename
    for moment in itertools.count():
        folder, killed, calls = tmp_path / f"failed{moment}", tmp_path / f"killed{moment}", itertools.count()
        shutil.copytree(tmp_path / "old", folder)

        def failing(source, target, moment=moment, folder=folder, killed=killed, calls=calls):
            if next(calls) == moment:
                shutil.copytree(folder, killed)  # what kill -9 would leave
                raise OSError("Input/output error")
            return rename(source, target)

        with patch.object(Path, "rename", failing), suppress(OSError):
            replace(folder, tmp_path / "new")
        if not killed.exists():
            break
        assert_same_files(folder, tmp_path / "old")
        assert values_loaded(killed) in ({1}, {2}, set())
        with pytest.raises(ZeroDivisionError), replacing(killed):  # the next export fails too
            raise ZeroDivisionError
        assert_same_files(killed, tmp_path / "old")
    assert moment > 6
    assert_same_files(folder, tmp_path / "new")


def test_other_files_and_variants_stay(tmp_path):
    folder = tmp_path / "my [run]"
    save(folder, 1, MANY, variant="fp16")
    (folder / "checkpoints").mkdir()
    (folder / "checkpoints/model.safetensors").write_text("another run's")
    (folder / "tokenizer.json").write_text("{}")
    others = {name: data for name, data in files(folder).items() if "config" not in name}
    save(tmp_path / "old", 1, MANY)
    replace(folder, tmp_path / "old")
    save(tmp_path / "new", 2, FEW)
    replace(folder, tmp_path / "new")
    assert files(folder) == others | files(tmp_path / "new")
