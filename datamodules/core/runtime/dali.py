"""Running DALI pipelines that are fed by the host. DALI is imported only once it is asked for."""

import ctypes
import os
import threading
from collections.abc import Callable, Mapping
from functools import cache
from importlib.metadata import distributions
from typing import Any
from weakref import WeakSet

import torch

from datamodules.core.runtime.transfer import Transfer
from datamodules.errors import MissingDependencyError

_PIPELINES: WeakSet[Any] = WeakSet()
_CODECS = ("nvidia-nvimgcodec-cu12", "nvidia-nvimgcodec-cu13")
_HARDWARE_IN_THREADS = 30  # What DALI's own default of 0.65 implies, taken as right for 16 threads.


def _keep_for_ever() -> None:
    """A forked child lacks a pipeline's threads, so it would hang or abort in destroying one that it inherited."""
    for pipeline in _PIPELINES:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(pipeline))


os.register_at_fork(after_in_child=_keep_for_ever)


def require_dali() -> None:
    try:
        import nvidia.dali  # noqa: F401, PLC0415
    except ImportError as error:
        raise MissingDependencyError(
            f"backend=dali needs NVIDIA DALI, which runs on Linux only ({error}). "
            "Install it with `pip install nvidia-dali-cuda120`, or set backend=torch."
        ) from None


def hardware_share(threads: int) -> float:
    """The share of JPEGs for a GPU's hardware decoder. The others need host threads, so it falls as they grow."""
    return _HARDWARE_IN_THREADS / (_HARDWARE_IN_THREADS + max(threads, 1))


@cache
def _codec_version() -> str:
    return next((found.version for name in _CODECS for found in distributions(name=name)), "")


def can_decode_crops(on_gpu: bool) -> bool:
    """nvImageCodec 0.9.0 is reported to crash on cropped JPEGs on a GPU: github.com/NVIDIA/nvImageCodec/issues/55."""
    return not (on_gpu and _codec_version().startswith("0.9.0."))


def placed(node: Any) -> Any:
    """A graph's node on the GPU, if the pipeline that is being defined has one."""
    from nvidia.dali import Pipeline  # noqa: PLC0415

    return node if Pipeline.current().device_id is None else node.gpu()


def define(graph: Callable[[], Any], batch_size: int, threads: int, device: torch.device) -> Any:
    """An unbuilt pipeline; for CUDA too this needs no GPU. `graph` may branch on per-sample flags with `if`."""
    from nvidia.dali import pipeline_def  # noqa: PLC0415

    return pipeline_def(graph, enable_conditionals=True)(
        batch_size=batch_size,
        num_threads=max(threads, 1),
        device_id=device.index if device.type == "cuda" else None,
        prefetch_queue_depth=1,
        exec_dynamic=True,  # Without it, DALI overwrites outputs that a consumer still holds.
    )


class Runner:
    """Feeds one batch to a graph's named `external_source`s and returns that batch's outputs.

    The loader prefetches, so the pipeline does not. It therefore holds no stale batch after an early stop, needs no
    reset, and fails at the batch that is at fault.
    """

    def __init__(self, graph: Callable[[], Any], threads: int, transfer: Transfer) -> None:
        self._graph, self._threads, self._transfer = graph, threads, transfer
        self._lock = threading.Lock()
        self._pipeline: Any = None

    def __call__(self, count: int, inputs: Mapping[str, Any]) -> list[torch.Tensor]:
        """Each input is a contiguous, native-endian array with a row for each sample, or a list of such arrays."""
        # The wait for the GPU comes after the lock is released, so the next batch's decoding overlaps with it.
        with self._transfer.side_stream(), self._lock:
            pipeline, self._pipeline = self._pipeline, None  # One that fails is not used again.
            if pipeline is None or pipeline.max_batch_size < count:
                pipeline = define(self._graph, count, self._threads, self._transfer.device)
                _PIPELINES.add(pipeline)
                pipeline.build()
            for name, values in inputs.items():
                pipeline.feed_input(name, values)
            # Given a stream, `run` returns once the GPU's work is queued. These stay alive until it is done.
            borrowed = [torch.from_dlpack(output.as_tensor()) for output in pipeline.run(self._transfer.stream)]
            # The consumer's stream reads these later, which only torch's allocator knows how to wait for.
            outputs = [output.clone() if output.is_cuda else output for output in borrowed]
            self._pipeline = pipeline
        return outputs
