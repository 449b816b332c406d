import subprocess
import sys
import zipfile

from tests.deploy.programs import ROOT
from tests.servers import COMMAND, environment


def test_the_wheel_is_whole_and_its_demo_runs(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True
    )
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
        packed = set(archive.namelist())
    sources = {
        str(file.relative_to(folder))
        for folder in (ROOT / "client", ROOT / "server")
        for file in folder.glob("clinfer*/**/*")
        if file.is_file() and file.suffix != ".pyc"
    }
    assert sources <= packed

    def run(*command):
        env = environment(PYTHONPATH=str(tmp_path / "site"))
        return subprocess.check_output(command, cwd=tmp_path, env=env, text=True, timeout=200)

    assert run(sys.executable, "-c", "import clinfer_server; print(clinfer_server.__file__)").startswith(
        str(tmp_path)
    )
    assert "shared memory" in run(*COMMAND, "demo")
