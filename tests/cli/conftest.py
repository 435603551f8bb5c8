import pytest
import yaml

from datamodules.cli import main


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, requires its exit status, and returns what it printed."""

    def run(*words, status=0):
        capsys.readouterr()
        result, printed = main([str(word) for word in words]), capsys.readouterr()
        assert result == status, printed
        return printed.err if status == 2 else printed.out

    return run


@pytest.fixture
def config(cli):
    return lambda *words: yaml.safe_load(cli("train", *words, "--print-config"))
