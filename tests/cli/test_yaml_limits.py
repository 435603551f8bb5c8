"""Settings that would expand without bound are refused, under a cap on memory and on processor time."""

import subprocess
import sys

from datamodules.cli.config.layers import read_yaml


def nested(first, shape):
    return f"a0: &a0 {first}\n" + "".join(f"a{i}: &a{i} {shape.replace('@', f'*a{i - 1}')}\n" for i in range(1, 40))


CASES = [
    (nested("[1, 1]", "[@, @, @, @]"), "aliases expand"),
    (nested("{x: 1}", "{<<: [@, @, @, @]}"), "aliases expand"),
    (nested("[1]", "[@]"), "levels deep"),
    ("a: " + "[" * 200 + "]" * 200, "levels deep"),
    ("a: &a [*a]", "inside its own anchor"),
    ("a: [" + "1," * 200_000 + "]", "100,000 values"),
    ("a: " + "1" * 5000, "digits"),
    ("#" * (5 << 20), "4 MiB"),
]
PROGRAM = """
import resource, sys
from datamodules.cli.config.grammar import Arguments
from datamodules.cli.config.layers import read_yaml
from datamodules.errors import ConfigError
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
if sys.platform == "linux":
    resource.setrlimit(resource.RLIMIT_DATA, (1 << 29, 1 << 29))
for word in sys.argv[1:]:
    try:
        Arguments.parse([word]) if "=" in word else read_yaml("config", word)
    except ConfigError as error:
        print(error)
"""


def test_each_is_refused_with_its_cause(tmp_path):
    for number, (text, _) in enumerate(CASES):
        (tmp_path / f"{number}.yaml").write_text(text)
    words = [*(f"{number}.yaml" for number in range(len(CASES))), "a=" + "[" * 999 + "]" * 999, "a." * 999 + "a=1"]
    result = subprocess.run([sys.executable, "-c", PROGRAM, *words], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    causes = [*(cause for _, cause in CASES), "levels deep", "levels deep"]
    for line, cause in zip(result.stdout.splitlines(), causes, strict=True):
        assert cause in line


def test_ordinary_anchors_still_work(tmp_path):
    (path := tmp_path / "a.yaml").write_text("a: &shared {x: 1}\nb: {<<: *shared, y: 2}\nc: *shared\n")
    assert read_yaml("config", path) == {"a": {"x": 1}, "b": {"x": 1, "y": 2}, "c": {"x": 1}}


def test_padded_numbers_stay_text(tmp_path):
    (path := tmp_path / "a.yaml").write_text("classes: [010, 007, 8, 0]\nweights: {010: 1e-3}\nempty:\n")
    assert read_yaml("config", path) == {"classes": ["010", "007", 8, 0], "weights": {"010": 0.001}, "empty": None}
