import subprocess
import sys
import zipfile

from tests.support.data import ROOT


def test_the_wheel_holds_every_file_of_the_package(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    package = (path for path in (ROOT / "gric_ray").rglob("*") if path.is_file() and path.suffix != ".pyc")
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {path.relative_to(ROOT).as_posix() for path in package} <= set(wheel.namelist())


def test_the_gpu_benchmark_runs_without_ray():
    program = "import sys; sys.modules['ray'] = None; from benchmarks.gpu import main; main()"
    flags = ["--rehearse", "--no-compile", "--images", "0", "--seconds", "0.1", "--batch-size", "4"]
    assert subprocess.check_output([sys.executable, "-c", program, *flags], cwd=ROOT, text=True).count(" ok ") >= 3
