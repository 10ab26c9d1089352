"""Makes an environment under .envs/ for each other framework and for Apptainer, unless it is there already.

python tests/systems/environments.py            those that `make test-systems` needs
python tests/systems/environments.py maxtext    about 2 GB, and needs python3.12 on the PATH
"""

import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2] / ".envs"
PACKAGES = {
    "tensorflow": ["tensorflow-cpu==2.22.*"],
    "jax": ["jax==0.10.2"],
    # The last release for Python 3.11. It borrows the project's torch, since pip would fetch a CUDA build.
    "megatron": ["--no-deps", "megatron-core==0.16.1"],
    # Later releases also hold Megatron-LM's parser of flags, which is all that is run of this one.
    "megatron-lm": ["--no-deps", "--python-version=3.12", "--ignore-requires-python", "megatron-core==0.21.0"],
    "maxtext": ["--no-deps", "maxtext==0.2.7"],
    "apptainer": ["apptainer=1.4"],  # Debian 12 has none, so it is conda-forge's
}


def make(name):
    folder, recipe = ROOT / name, " ".join(PACKAGES[name])
    stamp = folder / "installed"
    if stamp.exists() and stamp.read_text() == recipe:
        return
    if name == "apptainer" and not shutil.which("micromamba"):
        print("Apptainer's tests will be skipped, since there is no micromamba to install it with.")
        return
    print(f"Installing {recipe} in {folder}\n", end="", flush=True)
    shutil.rmtree(folder, ignore_errors=True)
    if name == "apptainer":
        create = ["micromamba", "create", "--quiet", "--yes", "--override-channels", "--channel=conda-forge"]
        subprocess.run([*create, f"--prefix={folder}", *PACKAGES[name]], check=True)
    else:
        make_venv(name, folder)
    stamp.write_text(recipe)


def make_venv(name, folder):
    python = "python3.12" if name == "maxtext" else sys.executable
    if not shutil.which(python):
        sys.exit("MaxText needs Python 3.12. Put python3.12 on the PATH.")
    # pyenv's python3.12 runs only when that version is chosen.
    subprocess.run(
        [python, "-m", "venv", "--without-pip", folder], check=True, env={"PYENV_VERSION": "3.12"} | os.environ
    )
    (packages,) = folder.glob("lib/*/site-packages")
    # pip takes another Python's wheel only into a plain folder.
    install(folder, PACKAGES[name] + ["--target", packages] * (name == "megatron-lm"))
    if name.startswith("megatron"):
        (packages / "torch.pth").write_text(str(Path(importlib.util.find_spec("torch").origin).parents[1]))
    if name == "maxtext":
        install(folder, maxtext_needs(packages))


def maxtext_needs(packages):
    """MaxText has no extra for CPUs. That for TPUs serves without their driver."""
    (maxtext,) = importlib.metadata.distributions(name="maxtext", path=[str(packages)])
    for needed in map(Requirement, maxtext.requires):
        if needed.marker.evaluate({"extra": "tpu"}) and needed.name != "libtpu":
            yield needed.name + str(needed.specifier)


def install(folder, packages):
    # Compiling every file takes longer than the install. Python compiles the few that are imported.
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python"]
    subprocess.run([*pip, "install", "--quiet", "--no-compile", "--prefer-binary", *packages], check=True)


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(PACKAGES):
        sys.exit(f"There is no environment {unknown.pop()}. Choose from {', '.join(PACKAGES)}.")
    with ThreadPoolExecutor() as pool:
        list(pool.map(make, sys.argv[1:] or [name for name in PACKAGES if name != "maxtext"]))
