"""A run.dir that is a URL. fsspec's file:// stands for the storage."""

import shutil
from pathlib import Path

import pytest
import torch

from tests.reference import SGD, plain_loop
from tests.running import assert_same_weights, command
from trainer import UserError
from trainer.checkpoint import uploader
from trainer.checkpoint.remote import AnotherJobWrites, RemoteFolder, local_folder


@pytest.fixture
def url(workdir, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(workdir / "disk"))
    return f"file://{workdir}/bucket/run"


def write(remote, text, name="checkpoints/last.pt"):
    (remote.local / name).parent.mkdir(exist_ok=True)
    (remote.local / name).write_text(text)


@pytest.mark.slow
def test_a_run_resumes_on_an_empty_disk(url):
    job = [*SGD.split(), f"run.dir={url}", "checkpoint.every_steps=1", "checkpoint.keep=2"]
    command([*job, "train.max_steps=4"], ranks=2)
    shutil.rmtree("disk")
    run = command([*job, "train.max_steps=7"], folder="bucket/run")
    assert "Resuming from last.pt at step 4" in run.output and run.summary["steps"] == 7
    assert_same_weights(torch.load("bucket/run/checkpoints/last.pt")["model"], plain_loop(7)[0])
    assert sorted(path.name for path in Path("bucket/run/checkpoints").iterdir()) == [
        "best.pt",
        "last.pt",
        "step-000000006.pt",
    ]


def test_an_unsent_checkpoint_is_kept_unless_the_run_went_on_elsewhere(url):
    remote = RemoteFolder(url)
    write(remote, "sent")
    remote.send()
    write(remote, "never sent")
    assert (local_folder(url) / "checkpoints/last.pt").read_text() == "never sent"

    Path("bucket/run/checkpoints/last.pt").write_text("from another machine")
    with pytest.raises(AnotherJobWrites):
        remote.send()
    assert (local_folder(url) / "checkpoints/last.pt").read_text() == "from another machine"

    shutil.rmtree("bucket/run")
    assert not list(local_folder(url).iterdir())


def test_removing_the_local_copy_doesnt_delete_the_run(url):
    remote = RemoteFolder(url)
    write(remote, "sent")
    remote.send()
    shutil.rmtree(remote.local)
    remote.send()
    assert Path("bucket/run/checkpoints/last.pt").read_text() == "sent"


def test_a_users_file_of_a_kind_that_is_never_sent_isnt_deleted(url):
    Path("bucket/run").mkdir(parents=True)
    Path("bucket/run/uv.lock").write_text("the environment")
    local_folder(url)
    RemoteFolder(url).send()
    assert Path("bucket/run/uv.lock").read_text() == "the environment"


def test_files_that_cant_be_sent_are_named_and_sent_later(url, monkeypatch):
    monkeypatch.setattr(uploader, "CLOSING_SECONDS", 0)
    sender = uploader.Uploader(url, lambda: None)
    remote = RemoteFolder(url)
    write(remote, "the result")
    Path("bucket").write_text("a file in the folder's way")
    with pytest.raises(UserError, match=f"They are in {remote.local}"):
        sender.close()
    Path("bucket").unlink()
    local_folder(url)
    uploader.Uploader(url, lambda: None).close()
    assert Path("bucket/run/checkpoints/last.pt").read_text() == "the result"
