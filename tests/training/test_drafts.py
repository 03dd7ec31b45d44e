"""A checkpoint's draft on a disk, where the ranks race to publish it."""

from pathlib import Path

from ringspan.training.checkpoints.drafts import DiskDraft


def test_another_rank_may_publish_as_soon_as_the_last_receipt_is_there(tmp_path, monkeypatch):
    ours, theirs = (DiskDraft(tmp_path / "step-00000001", 1, "attempt") for _ in range(2))
    ours.make_folder()
    rename = Path.replace

    def publishing_at_once(source, target):
        rename(source, target)
        if target.name.startswith("receipt") and (files := theirs.files_if_last()) is not None:
            theirs.publish(files)

    monkeypatch.setattr(Path, "replace", publishing_at_once)
    ours.leave_receipt({})
    assert ours.files_if_last() is None
    assert DiskDraft.finished_in(tmp_path) == ["step-00000001"]
