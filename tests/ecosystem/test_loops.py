import json
from pathlib import Path

from tests.cli.helpers import torchrun
from tests.support import indices_of


def test_a_plain_loop_and_fabric_shard_and_resume_under_torchrun():
    result = torchrun("-m", "tests.ecosystem.loops")
    assert result.returncode == 0, result.stderr

    whole, resumed = (Path(f"{name}0.txt").read_text().splitlines() for name in ("whole", "resumed"))
    assert len(whole) == 2 * 512 // 64
    assert resumed == whole[15:]

    ranks = [json.loads(Path(f"fabric{rank}.json").read_text()) for rank in range(2)]
    assert sorted(indices_of(ranks[0]["whole"][:4] + ranks[1]["whole"][:4])) == list(range(16))
    assert all(rank["resumed"] == rank["whole"][3:] for rank in ranks)
