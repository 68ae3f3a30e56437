import onnx
import pytest

from texelc.tools import cli


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a subcommand on a model, which it saves as m.onnx in the current folder. Returns what it prints."""
    monkeypatch.chdir(tmp_path)

    def run(name, model, *flags, status=0):
        onnx.save(model, "m.onnx")
        actual = cli.main([name, "m.onnx", *flags])
        output = capsys.readouterr()
        assert actual == status, output
        return output.out + output.err

    return run
