"""What torchrun and SLURM tell a process through its environment."""

import os
import subprocess

from datamodules.cli.terminal import say


def launched() -> tuple[int, int] | None:
    """The processes on each node and the nodes, if torchrun or srun has started them."""
    if "LOCAL_WORLD_SIZE" in os.environ and "WORLD_SIZE" in os.environ:
        each = int(os.environ["LOCAL_WORLD_SIZE"])
        return each, int(os.environ["WORLD_SIZE"]) // each
    if slurm_job() and "SLURM_STEP_NUM_TASKS" in os.environ:
        nodes = int(os.environ.get("SLURM_STEP_NUM_NODES", "1"))
        return int(os.environ["SLURM_STEP_NUM_TASKS"]) // nodes, nodes
    return None


def slurm_job() -> str | None:
    """The batch job's id, which a requeued job keeps. An interactive shell has none, as in Lightning."""
    if os.environ.get("SLURM_JOB_NAME") in ("bash", "interactive"):
        return None
    if "SLURM_ARRAY_JOB_ID" in os.environ and "SLURM_ARRAY_TASK_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ.get("SLURM_JOB_ID")


def was_requeued() -> bool:
    return os.environ.get("SLURM_RESTART_COUNT", "0") != "0"


def requeue(job: str) -> None:
    try:
        subprocess.run(["scontrol", "requeue", job], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        say(f"Could not requeue job {job}: {error}")
