import os
import signal
from pathlib import Path

import pytest
import torch

from tests.cli.helpers import NUMBERS, journal, runs

FIT = ["train", *NUMBERS, "trainer.max_epochs=3"]


@pytest.fixture
def slurm(monkeypatch, tmp_path):
    """One task of job 41, and an `scontrol` that notes its arguments in the file that is returned."""
    (tmp_path / "scontrol").write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/calls\n')
    (tmp_path / "scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    for name, value in {"JOB_ID": 41, "JOB_NAME": "a", "NTASKS": 1, "PROCID": 0, "LOCALID": 0, "NODEID": 0}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    return tmp_path / "calls"


def last(run):
    return torch.load(run / "checkpoints/last.ckpt", weights_only=True)


@pytest.mark.parametrize(("batch", "accumulate"), [(2, 1), (6, 1), (9, 2)])
@pytest.mark.parametrize("name", ["SIGUSR1", "SIGTERM"])
def test_a_preempted_job_carries_on_in_its_own_folder(cli, slurm, monkeypatch, name, batch, accumulate):
    fit, handler = [*FIT, f"trainer.accumulate_grad_batches={accumulate}"], signal.getsignal(signal.SIGTERM)
    cli(*fit, "model.path=whole", "output_dir=unbroken")
    monkeypatch.setenv("JOURNAL_SIGNAL", f"{batch}:{name}")
    assert f"Stopped by {name}" in cli(*fit, status=128 + getattr(signal, name))
    assert len(journal()) == batch + batch % accumulate
    assert slurm.read_text() == "requeue 41\n" if name == "SIGUSR1" else not slurm.exists()
    assert signal.getsignal(signal.SIGTERM) == handler
    cli(*fit)
    (run,), (unbroken,) = runs(), Path("unbroken").iterdir()
    assert journal() == journal("whole")
    assert last(run)["state_dict"]["layer.bias"] == last(unbroken)["state_dict"]["layer.bias"]
    assert len(list(run.glob("logs/version_*"))) == 2


@pytest.mark.parametrize(("other", "words"), [({"JOB_ID": "42"}, []), ({"CLUSTER_NAME": "b"}, []), ({}, ["seed=1"])])
def test_another_job_or_command_starts_afresh(cli, slurm, monkeypatch, other, words):
    monkeypatch.setenv("JOURNAL_SIGNAL", "2:SIGTERM")
    cli(*FIT, status=143)
    for name, value in other.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    cli(*FIT, *words)
    assert [last(run)["global_step"] for run in runs()] == [2, 18]
    assert len(journal()) == 2 + 18


def test_an_array_task_requeues_only_itself(cli, slurm, monkeypatch):
    monkeypatch.setenv("SLURM_ARRAY_JOB_ID", "41")
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "3")
    monkeypatch.setenv("JOURNAL_SIGNAL", "1:SIGUSR1")
    cli(*FIT, status=128 + signal.SIGUSR1)
    assert slurm.read_text() == "requeue 41_3\n"


def test_a_finished_run_is_repeated_by_hand_but_not_by_a_requeue(cli, slurm, monkeypatch):
    cli(*FIT)
    cli(*FIT)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    cli(*FIT)
    assert (len(runs()), len(journal())) == (2, 36)


def test_a_crash_loses_only_what_came_after_the_periodic_checkpoint(cli, slurm, monkeypatch):
    monkeypatch.setenv("JOURNAL_SIGNAL", "4:crash")
    with pytest.raises(ZeroDivisionError):
        cli(*FIT, "checkpoint_minutes=0")
    assert last(runs()[0])["global_step"] == 3
    cli(*FIT, "checkpoint_minutes=0")
    assert journal()[3] == journal()[4]
    assert len(journal()) == 19
