"""Real processes over gloo: three ranks on one node, and two nodes on loopback."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support import NumbersDataModule, Recorder, SaveEverywhere, indices_of, quiet_trainer

ROOT = Path(__file__).parents[2]
EVEN = {"train_size": 24, "val_size": 11, "global_batch_size": 6}


@pytest.fixture(scope="module", params=[(1, 3), (2, 1)], ids=["3 ranks", "2 nodes"])
def run(request, tmp_path_factory):
    (nodes, devices), folder = request.param, tmp_path_factory.mktemp("ranks")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PL_GLOBAL_SEED", "10")
        alone, saver = Recorder(), SaveEverywhere(tmp_path_factory.mktemp("alone"), "on_train_batch_end")
        quiet_trainer(max_epochs=2, callbacks=[saver]).fit(alone, NumbersDataModule(**EVEN))
    shutil.copy(saver.saved[1][0], folder / "alone.ckpt")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = f"-m torch.distributed.run --nnodes {nodes} --nproc-per-node {devices} --master-addr 127.0.0.1"
    environment = os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    processes = [
        subprocess.Popen(
            [
                sys.executable,
                *launch.split(),
                f"--master-port={port}",
                f"--node-rank={node}",
                "-m",
                "tests.core.ranks",
                folder,
            ],
            env=environment,
            cwd=folder,
        )
        for node in range(nodes)
    ]
    try:
        assert [process.wait(280) for process in processes] == [0] * nodes
    finally:
        for process in processes:
            process.terminate()
    ranks = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(nodes * devices)]
    return SimpleNamespace(ranks=ranks, alone=alone.trained, folder=folder)


def joined(shares):
    """The global batches."""
    return [[sample for part in step for sample in part] for step in zip(*shares, strict=True)]


def validated(run, scenario):
    return sorted(index for seen in run.ranks for index in indices_of(seen[scenario]["validated"][-1]))


@pytest.mark.parametrize("scenario", ["even", "direct"])
def test_ranks_together_train_on_what_one_process_would_under_rank_zeros_seed(run, scenario):
    assert joined(seen[scenario]["trained"] for seen in run.ranks) == run.alone
    assert validated(run, scenario) == list(range(11))


@pytest.mark.parametrize("scenario", ["plain", "solo", "late"])
def test_a_plain_loop_shares_the_epoch_whatever_one_rank_reads_alone_or_late(run, scenario):
    assert joined(seen[scenario] for seen in run.ranks) == run.alone


def test_ranks_of_a_plain_loop_that_do_not_read_the_same_are_refused(run):
    assert "Rank 0 is training on epoch 0, and other ranks are not reading it" in run.ranks[0]["one_reader"]
    for rank, seen in enumerate(run.ranks):
        assert "differ in their training data" in seen["plain_unequal"]
        assert f"Rank {rank} began epoch {rank} with seed 10" in seen["other_epoch"]


def test_checkpoints_move_between_rank_counts(run):
    assert joined(seen["resumed"]["trained"] for seen in run.ranks) == run.alone[2:]
    model = Recorder()
    quiet_trainer(max_epochs=2).fit(
        model, NumbersDataModule(**EVEN), ckpt_path=run.folder / "4-on_train_batch_end.ckpt"
    )
    assert model.trained == run.alone[5:]


@pytest.mark.parametrize(("scenario", "each"), [("tail", 2), ("ones", 1)])
def test_a_tail_shorter_than_the_ranks_is_neither_lost_nor_repeated(run, scenario, each):
    everything = list(range(each * len(run.ranks) + 1))
    assert sorted(indices_of(joined(seen[scenario]["trained"] for seen in run.ranks))) == sorted(everything * 2)
    assert validated(run, scenario) == everything


def test_a_rank_whose_only_sample_is_skipped_does_not_hang_the_others(run):
    assert validated(run, "emptied") == [index for index in range(len(run.ranks)) if index != 1]


def test_a_sharded_model_evaluates_each_sample_once_in_equal_steps(run):
    readable = [index for index in range(2 * len(run.ranks) + 1) if index != 1]
    assert validated(run, "sharded") == readable
    assert {len(seen["sharded"]["validated"][-1]) for seen in run.ranks} == {2}
    if len(run.ranks) == 2:
        assert [indices_of(seen["tensor_parallel"]["validated"][-1]) for seen in run.ranks] == [readable] * 2


def test_a_sharded_model_trains_and_resumes_with_and_without_tensor_parallelism(run):
    size = 2 * len(run.ranks) + 1
    module = NumbersDataModule(train_size=size, batch_size=1, shuffle_seed=10, unreadable=(1,), on_error="skip")
    expected = [row for _ in range(2) for batch in module.train_dataloader() for row in batch.tolist()]
    for number, runs in enumerate(zip(*(seen["trained_sharded"] for seen in run.ranks), strict=True)):
        wholes = [each["whole"] for each in runs]
        replicas = wholes[:: number + 1]
        assert [row for step in joined(each["trained"] for each in replicas) for row in step] == expected
        assert sorted(i for each in replicas for i in indices_of(each["validated"][-1])) == [0, *range(2, size)]
        assert number == 0 or wholes[0] == wholes[1]
        for each in runs:
            assert each["resumed"] == each["whole"] | {"trained": each["whole"]["trained"][1:]}


def test_what_cannot_be_shared_is_refused_on_every_rank(run):
    for seen in run.ranks:
        assert f"val split has {len(run.ranks) - 1} samples for {len(run.ranks)} ranks" in seen["too_few"]
        assert "Rank 1 and rank 0 differ in their training data (13 samples and 12)" in seen["unequal"]


def test_shards_follow_the_data_parallel_rank(run):
    trained = [seen["one_replica"]["trained"] for seen in run.ranks]
    assert sorted(indices_of(trained[0])) == list(range(12)) and all(other == trained[0] for other in trained)


def test_pictures_are_validated_once_on_either_backend(run, backend):
    assert sorted(index for seen in run.ranks for index in seen["pictures"][backend]) == list(range(24))
