"""The wheel holds the whole package, declares what it imports, and runs the main job outside the checkout."""

import ast
import email
import os
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
import zipfile
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import workbench as wb

ROOT = Path(__file__).parents[2]


def run(*arguments, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(arguments, cwd=cwd, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout


@pytest.fixture(scope="module")
def tracked():
    """What a clone holds. In a download with no history, that is whatever is there."""
    if (ROOT / ".git").exists():
        names = run("git", "-c", f"safe.directory={ROOT}", "ls-files", "-z", cwd=ROOT).split("\0")
    else:
        found = [*ROOT.iterdir(), *(ROOT / "workbench").rglob("*")]
        names = [path.relative_to(ROOT).as_posix() for path in found if path.suffix != ".pyc"]
    return [name for name in names if (ROOT / name).is_file()]


@pytest.fixture(scope="module")
def wheel(tracked, tmp_path_factory):
    copy = tmp_path_factory.mktemp("clone")
    for name in tracked:
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(ROOT / name, copy / name)
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", cwd=copy)
    (built,) = (copy / "dist").glob("*.whl")
    return built


def test_the_wheel_holds_every_package_file_and_the_licence_and_nothing_else(wheel, tracked):
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    about = {name for name in names if name.startswith(f"circuit_workbench-{wb.__version__}.dist-info/")}
    assert names - about == {name for name in tracked if name.startswith("workbench/")}
    assert any(name.endswith("/LICENSE") for name in about)


def test_every_import_is_a_declared_dependency(wheel):
    with zipfile.ZipFile(wheel) as archive:
        (metadata,) = [archive.read(name) for name in archive.namelist() if name.endswith("/METADATA")]
        trees = [ast.parse(archive.read(name)) for name in archive.namelist() if name.endswith(".py")]
    needs = [Requirement(line) for line in email.message_from_bytes(metadata).get_all("Requires-Dist")]
    declared = {canonicalize_name(need.name) for need in needs if "dev" not in str(need.marker)}
    imported = set()
    for node in (node for tree in trees for node in ast.walk(tree)):
        if isinstance(node, ast.Import):
            imported |= {alias.name.split(".")[0] for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            imported.add(node.module.split(".")[0])
    foreign, owners = imported - sys.stdlib_module_names - {"workbench"}, packages_distributions()
    assert "torch" in foreign
    missing = {
        name for name in foreign if not declared & set(map(canonicalize_name, owners.get(name, [name])))
    }
    assert missing == set()


def test_the_main_job_runs_from_the_wheel_in_a_new_environment(wheel, model_folder, tmp_path):
    home = tmp_path / "environment"
    venv.create(home, symlinks=os.name != "nt")
    places = sysconfig.get_paths("venv", vars={"base": home, "platbase": home})
    python, packages = Path(places["scripts"]) / "python", Path(places["purelib"])
    pip = [sys.executable, "-m", "pip", "--python", python, "--disable-pip-version-check"]
    run(*pip, "install", "--no-index", "--no-deps", "--no-compile", wheel, cwd=tmp_path)
    # The heavy dependencies are borrowed. An editable install is not, since its own .pth file is not read.
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    found = run(python, "-c", "import workbench; print(workbench.__file__)", cwd=tmp_path)
    assert Path(found.strip()).resolve().is_relative_to(packages.resolve())

    command = [python.with_name("workbench"), "bias", "--model", model_folder, "--out", "run"]
    printed = run(*command, "--method", "eap", "--edges", "20", cwd=tmp_path)
    assert wb.load_result(tmp_path / "run").summary() in printed
    assert (tmp_path / "run" / "report.html").stat().st_size > 10_000
