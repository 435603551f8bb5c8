"""Time our loaders beside their peers, and print a Markdown table for each workload."""

import argparse
import importlib
import pkgutil
import re
import statistics
import tempfile
from contextlib import ExitStack
from pathlib import Path

from benchmarks import workloads
from benchmarks.timing import Runner

WORKLOADS = [module.name for module in pkgutil.iter_modules(workloads.__path__)]


def _table(title: str, runners: dict[str, Runner], peers: list[str]) -> str:
    medians = {name: statistics.median(runner.rates) for name, runner in runners.items() if runner.rates}
    peers = [peer for peer in peers if peer in medians]
    rows = [
        [title, "Samples/s", "Range", "Memory", *(f"x {peer}" for peer in peers)],
        ["---", *["--:"] * (3 + len(peers))],
    ]
    for name, median in medians.items():
        runner = runners[name]
        spread, memory = f"{min(runner.rates):,.0f} to {max(runner.rates):,.0f}", f"{runner.peak_bytes / 1e9:.1f} GB"
        ratios = ["" if name in peers else f"{median / medians[peer]:.2f}" for peer in peers]
        rows.append([name, f"{median:,.{int(median < 100)}f}", spread, memory, *ratios])
    absent = [f"\nNot run: {name} ({runner.missing})." for name, runner in runners.items() if runner.missing]
    return "\n".join([*(f"| {' | '.join(row)} |" for row in rows), *absent, ""])


def run(workload: str, data: Path | None, only: str, rounds: int, seconds: float) -> str:
    module = importlib.import_module(f"benchmarks.workloads.{workload}")
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        title = f"{workload}, {'given' if data else 'generated'} files"
        if data is None:
            (data := scratch / "data").mkdir()
            module.generate(data)
        runners = {}
        for number, name in enumerate(module.OURS | module.PEERS):
            if re.search(only, name):
                (own := scratch / str(number)).mkdir()
                runners[name] = Runner(workload, name, data, own)
                stack.callback(runners[name].stop)
        for turn in range(rounds + 1):  # The first is not counted: the system may have paged out an idle one's files.
            for runner in runners.values():
                if runner.missing is None:
                    runner.round(seconds, counted=turn > 0)
        return _table(title, runners, list(module.PEERS))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "workloads",
        nargs="*",
        default=WORKLOADS,
        metavar="NAME[=DIR]",
        help=f"any of {', '.join(WORKLOADS)} (default: all), on the dataset in DIR or else on generated data",
    )
    parser.add_argument("--only", default="", metavar="REGEX", help="run only the contenders whose names match")
    parser.add_argument("--rounds", type=int, default=5, help="turns for each contender (default: 5)")
    parser.add_argument("--seconds", type=float, default=3.0, help="the length of a turn (default: 3)")
    options = parser.parse_args()
    chosen = [entry.partition("=")[::2] for entry in options.workloads]
    for name, _ in chosen:
        if name not in WORKLOADS:
            parser.error(f"there is no workload '{name}'; choose from {', '.join(WORKLOADS)}")
    for name, data in chosen:
        print(
            run(name, Path(data).absolute() if data else None, options.only, options.rounds, options.seconds),
            flush=True,
        )


if __name__ == "__main__":
    main()
