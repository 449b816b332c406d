"""The manual's code runs."""

import re
import shlex
import subprocess
import sys

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from clinfer.descriptions import NetworkOptions
from clinfer_server.cli import app
from clinfer_server.serving.models.network_settings import read_tables, with_table
from tests.docs.pages import PAGES, ROOT, blocks, is_excerpt, name_of, pages_with
from tests.servers import ServerProcess, environment

COMMANDS = get_command(app).commands
TARGETS = re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)


@pytest.mark.parametrize("page", pages_with("python", "pycon"), ids=name_of)
def test_python(page, folder, served):
    """Each page has a process, since tritonclient cannot share one with the server's proto."""
    command = [sys.executable, "-m", "tests.docs.run_page", page, served.address]
    env = environment()
    env["PYTHONPATH"] = f"{ROOT}:{env.get('PYTHONPATH', '')}"
    subprocess.run(command, cwd=folder, env=env, check=True, timeout=200)


def test_excerpts_are_in_the_source():
    source = "".join(file.read_text() for file in ROOT.glob("server/**/*.py"))
    excerpts = [block for page in PAGES for block in blocks(page, "python") if is_excerpt(block)]
    assert [block.text for block in excerpts if block.text not in source] == []


def test_the_settings_file(tmp_path):
    (block,) = blocks(ROOT / "docs/command-line.md", "toml")
    (path := tmp_path / "settings.toml").write_text(block.text)
    settings = {n: with_table(NetworkOptions(), n, table, path) for n, table in read_tables(path).items()}
    assert (settings["resnet50"].max_batch, settings["detector.v2"].backends) == (8, ["cpu"])


@pytest.mark.parametrize("page", pages_with("sh"), ids=name_of)
def test_shell(page, folder, served, monkeypatch):
    """Blocks that use only clinfer are run. The others install, deploy or benchmark, and are only checked."""
    monkeypatch.chdir(folder)
    for block in blocks(page, "sh"):
        subprocess.run(["bash", "-n"], input=block.text, text=True, check=True)
        lines = [shlex.split(line, comments=True) for line in block.text.replace("\\\n", "").splitlines()]
        for words in filter(None, lines):
            check(words)
        if all(words[:1] in (["clinfer"], ["mkdir"], ["cp"]) and "--host" not in words for words in lines):
            for words in lines:
                run(words, served)


def check(words):
    """The targets, scripts and options that a line names exist."""
    flags = {word.partition("=")[0] for word in words if word.startswith("--")}
    match [words[0].rpartition("/")[2], *words[1:]]:
        case ["make", target, *_]:
            assert target in TARGETS
        case ["clinfer", command, *_]:
            assert flags <= {flag for option in COMMANDS[command].params for flag in option.opts}
        case ["python", "-m", "tools.lab.drivers", _, *arguments]:
            check(["python", *arguments])
        case ["python", "-m", module, *_] if module.startswith(("benchmarks.", "tools.")):
            source = (ROOT / f"{module.replace('.', '/')}.py").read_text()
            if "parser_for(" in source:
                source += (ROOT / "tools/lab/arguments.py").read_text()
            if "add_input_options(" in source:
                source += (ROOT / "benchmarks/inputs.py").read_text()
            assert [flag for flag in flags if f'"{flag}"' not in source] == []


def run(words, served):
    match words:
        case ["clinfer", "serve", *arguments]:
            with ServerProcess(*arguments, "--backends=cpu") as server:
                assert server.stop() == 0
        case ["clinfer", *arguments]:
            env = {"CLINFER_ADDRESS": served.address, "CLINFER_SECONDS": "0", "CLINFER_RUNS": "1"}
            done = CliRunner().invoke(app, arguments, env=env, catch_exceptions=False)
            assert done.exit_code == 0, done.output
        case _:
            subprocess.run(words, check=True)
