"""Machines that are like Colab's and Kaggle's: a real kernel, a Python without snugfit, and the platform's modules."""

import json
import os
import shutil
import site
import sysconfig
import venv
from pathlib import Path

import nbformat
from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError

TOKEN = "hf_standin"
# Collecting garbage while torch loads and unloads takes a third of the time of each short process.
NO_COLLECTING = "import atexit, gc; gc.disable(); atexit.register(gc.freeze)\n"
_MODULES = {
    "google/colab/__init__.py": "",
    "google/colab/drive.py": """
import os
def mount(mountpoint):
    if not os.path.exists(mountpoint):
        os.symlink(os.environ["HOST_DRIVE"], mountpoint)
def flush_and_unmount():
    os.unlink("drive")
""",
    "google/colab/files.py": """
import os, pathlib
def upload():
    return {path.name: path.read_bytes() for path in pathlib.Path(os.environ["HOST_UPLOADS"]).iterdir()}
""",
    "google/colab/userdata.py": f"def get(key):\n    return {{'HF_TOKEN': '{TOKEN}'}}[key]\n",
    "kaggle_secrets.py": """
class BackendError(Exception):
    pass
class UserSecretsClient:
    def get_secret(self, label):
        raise BackendError(label)
""",
}


def new_python(folder):
    """An environment that sees all that is installed here but snugfit. pip can write only into `folder`."""
    venv.create(folder, symlinks=True)
    own = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    borrowed = folder / "borrowed"
    borrowed.mkdir()
    for path in Path(site.getsitepackages()[0]).iterdir():
        if "snugfit" not in path.name:
            (borrowed / path.name).symlink_to(path)
    (own / "borrowed.pth").write_text(f"{borrowed}\n{NO_COLLECTING}")
    for name, source in _MODULES.items():
        (own / name).parent.mkdir(parents=True, exist_ok=True)
        (own / name).write_text(source)
    return folder / "bin" / "python"


def run_all(path, python, folder, *, interrupt_at=None, **variables):
    """Run the notebook on a new machine whose current folder is `folder`. Gives it back, with its outputs."""
    machine = python.parents[1] / "machine"
    shutil.rmtree(machine, ignore_errors=True)
    (machine / "kernels" / "python3").mkdir(parents=True)
    command = [str(python), "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    spec = {"argv": command, "display_name": "Python 3", "language": "python"}
    (machine / "kernels" / "python3" / "kernel.json").write_text(json.dumps(spec))
    specs = KernelSpecManager(kernel_dirs=[str(machine / "kernels")])
    manager = KernelManager(kernel_spec_manager=specs, ip="127.0.0.1", connection_file=str(machine / "kernel.json"))
    manager.client_class = "jupyter_client.asynchronous.AsyncKernelClient"

    class Client(NotebookClient):
        def process_message(self, message, cell, index):
            nonlocal interrupt_at
            content = message["content"]
            if interrupt_at and interrupt_at in content.get("data", {}).get("text/plain", content.get("text", "")):
                interrupt_at = None
                manager.interrupt_kernel()
            return super().process_message(message, cell, index)

    folder.mkdir(parents=True, exist_ok=True)
    offline = {"PIP_NO_INDEX": "1", "PIP_DISABLE_PIP_VERSION_CHECK": "1", "HF_HUB_OFFLINE": "1"}
    own = dict.fromkeys(("HOME", "TMPDIR", "SNUGFIT_CACHE"), str(machine)) | {"CUDA_VISIBLE_DEVICES": ""}
    (machine / "apt-get").write_text("#!/bin/sh\n")  # A test must not install a system package.
    (machine / "apt-get").chmod(0o755)
    own["PATH"] = f"{machine}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | offline | own | {name: str(value) for name, value in variables.items()}
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    try:
        Client(notebook, manager, timeout=600).execute(cwd=str(folder), env=environment, cleanup_kc=True)
    except CellExecutionError as error:
        if error.ename != "StoppedError" and (error.ename != "CellError" or "Interrupted" not in error.evalue):
            raise AssertionError(printed(notebook)) from error
    return notebook


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def printed(notebook):
    return "".join(output.get("text", "") + "\n".join(output.get("traceback", [])) for output in outputs(notebook))
