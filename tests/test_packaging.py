import shutil
import subprocess
import zipfile

from tests.helpers import ROOT, run_python


def test_demo_runs_from_a_wheel_outside_the_checkout(tmp_path):
    ignored = shutil.ignore_patterns(".*", "runs", "datasets", "build", "*.egg-info", "__pycache__")
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=ignored)
    built = run_python("-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, source)
    assert built.returncode == 0, built.stderr
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")

    code = "from uw_d2.config.loading import CONFIG_DIR; print(CONFIG_DIR);"
    code += "from uw_d2.cli.app import main; main()"
    environment = {"PYTHONPATH": str(tmp_path / "site")}
    done = run_python("-c", code, "demo", "--minutes", 0.02, env=environment, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith(str(tmp_path / "site"))
    assert "synthetic" in done.stdout
    assert (tmp_path / "site/uw_d2/shipped/urpc.onnx").exists()
    assert len(list((tmp_path / "runs/demo/predictions/overlays").iterdir())) == 16


def test_make_says_what_to_install_when_there_is_no_conda(tmp_path):
    for name in ("Makefile", "environment.yml", "pyproject.toml", "setup.py"):
        shutil.copy(ROOT / name, tmp_path)
    command = [shutil.which("make"), "demo"]
    done = subprocess.run(command, cwd=tmp_path, env={"PATH": ""}, capture_output=True, text=True)
    assert done.returncode
    assert "install micromamba" in done.stderr
