import sys
from dataclasses import dataclass

import pytest

from clinfer_server.cli import main


@dataclass
class Finished:
    status: int
    out: str
    err: str


@pytest.fixture
def command(server, capsys, caplog, monkeypatch, tmp_path):
    """Runs `clinfer ...` in this process, which saves its imports, in an empty folder and beside `server`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CLINFER_ADDRESS", server.address)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["clinfer", *map(str, arguments)])
        caplog.clear()
        with pytest.raises(SystemExit) as ended:
            main()
        out, err = capsys.readouterr()
        return Finished(ended.value.code, out, err + caplog.text)

    return run
