"""From files to the first batch, with an empty cache: text beside `datasets.map`, or conversations beside TRL.

    python -m benchmarks.tokenising text FOLDER
    python -m benchmarks.tokenising chat FOLDER

The rows are made of the paragraphs of FOLDER's text files. Use real text that does not repeat, since words that have
been seen cost us less. Imports and loading the tokenizer are not timed, and a small run comes first. TRL is left out
if it is not installed. For `tokenizers` 1.0 use an environment without Transformers, which refuses it.
"""

import argparse
import json
import logging
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import datasets
import psutil
import tokenizers

import datamodules.language
from datamodules.core.runtime.limits import usable_cores
from datamodules.language.text.find_tokenizer import find_tokenizer

Prepare = Callable[[Path, str], Any]
_LENGTH = 2048


def _rows(kind: str, folder: Path) -> list[str]:
    texts = (path.read_text(errors="replace") for path in sorted(folder.iterdir()) if path.is_file())
    paragraphs = [each for text in texts for each in text.split("\n\n") if 0 < len(each.strip()) < 1000]
    groups = [paragraphs[start : start + 16] for start in range(0, len(paragraphs) - 16, 16)]
    if kind == "text":
        return [json.dumps({"text": "\n\n".join(group)}) + "\n" for group in groups]
    roles = ("user", "assistant") * 2
    talks = (zip(roles, group[start:], strict=False) for group in groups for start in range(0, 16, 4))
    return [json.dumps({"messages": [{"role": r, "content": c.strip()} for r, c in talk]}) + "\n" for talk in talks]


def _ours(kind: str, name: str) -> Prepare:
    def prepare(path: Path, cache: str) -> Any:
        settings = {"data_dir": path, "tokenizer": name, "cache_dir": cache, "max_sequence_length": _LENGTH}
        settings |= {"pack": True, "on_overflow": "truncate"} if kind == "chat" else {}
        return next(iter(datamodules.create(kind.replace("text", "gpt_text"), **settings).train_dataloader()))

    return prepare


def _map(processes: int | None, name: str) -> Prepare:
    """With the library's fastest call, which is faster than going through Transformers."""
    engine = tokenizers.Tokenizer.from_str(find_tokenizer(name).definition)
    engine = engine.compile() if hasattr(engine, "compile") else engine
    encode = getattr(engine, "encode_batch_fast", engine.encode_batch)

    def ids(rows: dict[str, Any]) -> dict[str, Any]:
        return {"input_ids": [each.ids for each in encode(list(rows["text"]), add_special_tokens=False)]}

    def prepare(path: Path, cache: str) -> Any:
        rows = datasets.load_dataset("json", data_files=str(path), cache_dir=cache, split="train")
        return rows.map(ids, batched=True, num_proc=processes, remove_columns="text", new_fingerprint="ids")[:8]

    return prepare


def _trl(processes: int | None, name: str) -> Prepare:
    import transformers
    import trl

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes))

    def prepare(path: Path, cache: str) -> Any:
        rows = datasets.load_dataset("json", data_files=str(path), cache_dir=cache, split="train")
        options = {"assistant_only_loss": True, "packing": True, "max_length": _LENGTH, "dataset_num_proc": processes}
        config = trl.SFTConfig(cache, use_cpu=True, bf16=False, report_to="none", **options)
        trainer = trl.SFTTrainer(model, config, train_dataset=rows, processing_class=tokenizer)
        return next(iter(trainer.get_train_dataloader()))

    return prepare


def _time(make: Callable[[], Prepare], folder: Path, results: Any) -> None:
    prepare = make()
    for name in ("small.jsonl", "all.jsonl"):
        with tempfile.TemporaryDirectory() as cache:
            began, _ = time.perf_counter(), psutil.cpu_percent()
            prepare(folder / name, cache)
            figures = time.perf_counter() - began, psutil.cpu_percent()
    results.put(figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=("text", "chat"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    given, context = parser.parse_args(), multiprocessing.get_context("fork")
    datasets.disable_progress_bars()
    logging.disable(logging.WARNING)
    find_tokenizer(given.tokenizer)
    peer, label = (_map, "datasets.map") if given.kind == "text" else (_trl, "TRL")
    contenders = {"ours": partial(_ours, given.kind, given.tokenizer)}
    if given.kind == "text" or find_spec("trl"):
        for count in (None, usable_cores()):
            contenders[f"{label}, num_proc={count}"] = partial(peer, count, given.tokenizer)
    found, results = {name: [] for name in contenders}, context.Queue()
    with tempfile.TemporaryDirectory() as scratch:
        rows = _rows(given.kind, given.folder)
        Path(scratch, "small.jsonl").write_text("".join(rows[:200]))
        size = Path(scratch, "all.jsonl").write_text("".join(rows))
        for _ in range(given.rounds):
            for name, make in contenders.items():
                (process := context.Process(target=_time, args=(make, Path(scratch), results))).start()
                process.join()
                found[name].append(results.get(timeout=1))
    title = f"{len(rows):,} rows, {size / 1e6:.1f} MB, tokenizers {tokenizers.__version__}"
    print(f"| {title} | Seconds | Cores busy | x ours |")
    print("|---|--:|--:|--:|")
    medians = {name: [statistics.median(column) for column in zip(*each, strict=True)] for name, each in found.items()}
    for name, (seconds, busy) in medians.items():
        print(f"| {name} | {seconds:.2f} | {busy:.0f}% | {seconds / medians['ours'][0]:.2f} |")


if __name__ == "__main__":
    main()
