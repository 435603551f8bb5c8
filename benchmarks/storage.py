"""ImageNet training from archives, shards and a slow store, beside the peers: `python -m benchmarks.storage FOLDER`.

The first call writes the data into FOLDER, and the next ones measure. The store is the tests' server on loopback, with
30 ms for each request, and it shares the cores. A first epoch counts from before the dataset is constructed, and every
library is imported before that.
"""

import argparse
import builtins
import importlib
import io
import itertools
import logging
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.request
import zipfile
from contextlib import redirect_stdout
from pathlib import Path

import torch
from torch.utils.data import DataLoader
from torchvision.io import decode_image

import datamodules
from benchmarks.contenders import CORES
from benchmarks.workloads import imagenet
from datamodules.cli import main

SHARDS, CLASSES, LATENCY, OPEN_SECONDS = 16, 20, 0.03, 0.005
RECIPE = imagenet._recipe()


def class_folders(folder, photographs, count):
    """`count` files, which repeat the JPEGs below `photographs`, or else generated ones."""
    with tempfile.TemporaryDirectory() as generated:
        if photographs is None:
            imagenet.generate(photographs := Path(generated))
        originals = sorted(path for path in photographs.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
        for number, original in zip(range(count), itertools.cycle(originals)):
            (own := folder / f"train/{number % CLASSES}").mkdir(parents=True, exist_ok=True)
            shutil.copyfile(original, own / f"{number}.JPEG")


def prepare(folder, photographs, count):
    import datasets
    import litdata
    import webdataset

    class_folders(folder / "files", photographs, count)
    samples = [(str(path), int(path.parent.name)) for path in sorted(folder.glob("files/train/*/*"))]
    with zipfile.ZipFile(folder / "deflated.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for path, _ in samples:
            archive.write(path, Path(path).relative_to(folder / "files"))
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(CLASSES))
    for name in ("tars", "parquet"):
        (folder / name).mkdir()
    for shard in range(SHARDS):
        own = [imagenet._encoded(sample) for sample in samples[shard::SHARDS]]
        with webdataset.TarWriter(str(folder / f"tars/train-{shard:02}.tar")) as writer:
            for number, (content, label) in enumerate(own):
                writer.write({"__key__": f"{shard:02}{number:04}", "jpg": content, "cls": label})
        columns = {"image": [{"bytes": content} for content, _ in own], "label": [label for _, label in own]}
        datasets.Dataset.from_dict(columns, features).to_parquet(folder / f"parquet/train-{shard:02}.parquet")
    options = {"chunk_size": len(samples) // SHARDS, "num_workers": 1, "start_method": "fork", "verbose": False}
    litdata.optimize(imagenet._encoded, samples, str(folder / "chunks"), **options)
    main(["index", "imagenet", f"data.data_dir={folder / 'tars'}"])
    shutil.copytree(folder / "tars", folder / "unindexed", copy_function=os.link)
    (folder / "unindexed/datamodules.index").unlink()


def finished(sample):
    return RECIPE(decode_image(torch.frombuffer(bytearray(sample[0]), dtype=torch.uint8), "RGB")), int(sample[1])


def ours(data_dir, **fields):
    def start(cache):
        module = datamodules.create("imagenet", data_dir=data_dir, cache_dir=cache, **imagenet.SETTINGS | fields)
        return module.train_dataloader()

    return start


def slow_opens(start):
    opens = itertools.count(1)

    def delayed(*arguments, **options):
        if next(opens) == 1000:  # A reader that went round this would seem unaffected.
            print("(opens are being delayed)", file=sys.stderr)
        time.sleep(OPEN_SECONDS)
        return builtins.open(*arguments, **options)

    def patched(cache):
        sys.modules["datamodules.core.storage.local"].open = delayed
        return start(cache)

    return patched


def peers(url, workers):
    import datasets
    import litdata
    import webdataset

    options = {"batch_size": imagenet.BATCH, "num_workers": workers, "persistent_workers": True}

    def with_webdataset(cache):
        shards = webdataset.WebDataset(
            f"{url}/tars/train-{{00..{SHARDS - 1}}}.tar", shardshuffle=SHARDS, cache_dir=cache
        )
        return DataLoader(shards.shuffle(1000).to_tuple("jpg", "cls").map(finished), **options)

    def with_litdata(cache):
        litdata.streaming.downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # It has no setting for this.
        dataset = litdata.StreamingDataset("s3://chunks", cache_dir=cache, shuffle=True, transform=finished)
        return litdata.StreamingDataLoader(dataset, **options)

    def with_datasets(cache):
        files = [f"{url}/parquet/train-{shard:02}.parquet" for shard in range(SHARDS)]
        rows = datasets.load_dataset("parquet", data_files=files, split="train", streaming=True, cache_dir=cache)
        rows = rows.cast_column("image", datasets.Image(decode=False)).shuffle(seed=0, max_buffer_input_shards=1)
        return DataLoader(rows.map(lambda row: {"image": finished((row["image"]["bytes"], 0))[0]}), **options)

    return {"WebDataset": with_webdataset, "litdata": with_litdata, "datasets": with_datasets}


def requests_so_far(url):
    with urllib.request.urlopen(f"{url}/?count") as response:
        return int(response.read())


def measure(name, start, epochs, url):
    if name.startswith("ours"):
        importlib.import_module("obstore.store")  # Only now, since it does not survive a fork.
    with tempfile.TemporaryDirectory() as cache:
        rates, requests = [], [requests_so_far(url)]
        began = time.perf_counter()
        with redirect_stdout(io.StringIO()):
            loader = start(cache)
            for _ in range(epochs):
                count = sum(len(batch["image"] if isinstance(batch, dict) else batch[0]) for batch in loader)
                rates.append(count / (time.perf_counter() - began))
                began = time.perf_counter()
                requests.append(requests_so_far(url))
        counts = f"{requests[1] - requests[0]:>12,}{requests[-1] - requests[1]:>8,}"
        print(f"{name:<28}{counts}" + "".join(f"{rate:>9,.0f}" for rate in rates), flush=True)
        getattr(loader, "close", lambda: None)()


def run(folder, chosen, workers):
    command = [sys.executable, "-m", "tests.storage.server", str(folder), str(LATENCY)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().strip()
            os.environ.update(AWS_ENDPOINT_URL=url, AWS_METADATA_ENDPOINT=url, AWS_EC2_METADATA_SERVICE_ENDPOINT=url)
            local = {"files": "files", "zip": "deflated.zip", "tars": "tars", "Parquet": "parquet"}
            contenders = {f"local {name}": ours(folder / path, use_worker_cache=False) for name, path in local.items()}
            contenders["local files, 5 ms opens"] = slow_opens(contenders["local files"])
            contenders["ours, local tars, cached"] = ours(folder / "tars")
            contenders |= {"ours, S3, index": ours("s3://tars"), "ours, S3, no index": ours("s3://unindexed")}
            contenders |= {"ours, HTTP": ours(f"{url}/tars"), **peers(url, workers)}
            for source in (folder / "files", f"{url}/tars"):  # Kernels are compiled before the clock starts.
                with tempfile.TemporaryDirectory() as cache:
                    warm = ours(source, num_workers=0, overfit_num_batches=2)(cache)
                    list(warm), warm.close(), list(warm), warm.close()
            assert "obstore" not in sys.modules, "A fork would then fetch through a helper, as a user's run does not."
            print(f"{'':<23}Requests: epoch 1   later  Images/s in each epoch", flush=True)
            for name, start in contenders.items():
                if not chosen or any(word in name for word in chosen):
                    arguments = name, start, 8 if name.startswith("ours") else 2, url
                    process = multiprocessing.get_context("fork").Process(target=measure, args=arguments)
                    process.start(), process.join()
        finally:
            server.kill()


if __name__ == "__main__":
    for variable in [variable for variable in os.environ if variable.startswith("AWS_")]:
        del os.environ[variable]
    os.environ.update(AWS_ACCESS_KEY_ID="dummy", AWS_SECRET_ACCESS_KEY="dummy", AWS_REGION="us-east-1")
    os.environ.update(AWS_ALLOW_HTTP="true", AWS_EC2_METADATA_DISABLED="true", HF_HUB_DISABLE_TELEMETRY="1")
    os.environ.update(
        HF_ENDPOINT="http://127.0.0.1:9", HF_UPDATE_DOWNLOAD_COUNTS="0", LITDATA_DISABLE_VERSION_CHECK="1"
    )
    os.environ.update(AWS_CONFIG_FILE=os.devnull, AWS_SHARED_CREDENTIALS_FILE=os.devnull)
    logging.disable(logging.INFO)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("only", nargs="*", help="measure the rows whose names have one of these words")
    parser.add_argument("--photographs", type=Path, help="a folder of JPEGs to write, in place of generated ones")
    parser.add_argument("--count", type=int, default=6000, help="how many samples to write")
    parser.add_argument("--workers", type=int, default=CORES, help="for each of the peers")
    given = parser.parse_args()
    if (place := given.folder.absolute()).exists():
        run(place, given.only, given.workers)
    else:
        prepare(place, given.photographs, given.count)
