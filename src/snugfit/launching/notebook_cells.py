"""These strings are the cells of the generated notebooks. Each `$name` is filled in when a notebook is written.

Most of the cells' code runs before snugfit is installed, so it cannot import snugfit. The cells that run after the
installation call the `Session` class in session.py.
"""

COLAB_START = """
# $title

Choose **Runtime → Run all**, and let the notebook use your Google Drive. The run is kept there, in `snugfit/runs`.
After a disconnect, choose **Run all** again: training resumes from its last checkpoint.

To use a gated model or to push your model, add a secret named `HF_TOKEN` (the key icon in the left bar).
"""
COLAB_FILES = """
The first time, the notebook asks you to upload $files. It keeps uploads in the Drive folder `snugfit`, where you can
also put them yourself.
"""
KAGGLE_START = """
# $title

Switch on a GPU and the internet in the notebook's settings, then choose **Save Version → Save & Run All**.
If training needs more than one session, add the last version's output under **Add Input** and run the notebook again:
it resumes from the last checkpoint.

To use a gated model or to push your model, attach a secret named `HF_TOKEN` under **Add-ons → Secrets**.
"""
KAGGLE_FILES = """
The notebook needs a data set with $files among its inputs.
"""
WHEEL = """
snugfit is not on PyPI, so the notebook installs it from that wheel. `snugfit launch` writes one beside each notebook,
and `pip wheel --no-deps .` builds one in a copy of snugfit's source.
"""

SETTINGS = """
NAME = $name  # This names the run's folder, so a new name starts a new run.
PROMPT = "Write a Python function that merges two sorted lists."
PUSH_TO = ""  # a Hugging Face repository for the merged model, such as "you/your-model"

RECIPE = $recipe
"""

COLAB_STORAGE = """
from pathlib import Path

from google.colab import drive, files, userdata

DRIVE = Path("drive").absolute()
drive.mount(str(DRIVE))
HOME = DRIVE / "MyDrive" / "snugfit"
HOME.mkdir(exist_ok=True)
RUN = HOME / "runs" / NAME
MERGED = Path(f"{NAME}-merged").absolute()  # This is not on Drive, because a whole model would fill a free one.
get_secret = userdata.get


def find(name):
    if not (HOME / name).exists():
        print(f"Upload {name}. You can choose several files at once.")
        for uploaded, content in files.upload().items():
            (HOME / uploaded).write_bytes(content)
    if not (HOME / name).exists():
        raise FileNotFoundError(f"{name} is missing. Put it in the folder snugfit of your Drive, and run all again.")
    return HOME / name
"""
KAGGLE_STORAGE = """
from pathlib import Path

from kaggle_secrets import UserSecretsClient

INPUT = Path.cwd().parent / "input"
RUN = Path.cwd() / "runs" / NAME
MERGED = Path.cwd() / f"{NAME}-merged"


def get_secret(name):
    return UserSecretsClient().get_secret(name)


def find_all(name):
    # An input is at input/NAME or at input/KIND/OWNER/NAME.
    return [path for depth in (1, 2, 3) for path in INPUT.glob("*/" * depth + name)]


def find(name):
    if not find_all(name):
        raise FileNotFoundError(f"No input holds {name}. Add the newest version of its data set under Add Input.")
    return find_all(name)[0]
"""

INSTALL = """
import importlib
import shutil
import subprocess
import sys
from importlib.metadata import version


def run(*command):
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def pip(*words):
    done = run(sys.executable, "-m", "pip", "--quiet", *words)
    if done.returncode:
        raise RuntimeError(f"pip failed. Is the internet switched on?\\n{done.stdout}")


if not shutil.which("nvidia-smi") or run("nvidia-smi").returncode:
    print("This machine has no GPU, so training will be very slow. Switch one on in the notebook's settings.")

if tuple(map(int, version("torch").split(".")[:2])) < $oldest_torch:
    print("This machine's torch is too old for snugfit, and is being replaced.")
    pip("uninstall", "--yes", "torch", "torchvision", "torchaudio")
    pip("install", $torch)

if not shutil.which("bwrap") and shutil.which("apt-get"):  # bubblewrap isolates the code that the model writes.
    run("apt-get", "update", "-qq")
    run("apt-get", "install", "--yes", "-qq", "bubblewrap")

pip("uninstall", "--yes", "torchao")  # snugfit does not use it, and an old version breaks some versions of peft.
pip("install", $snugfit, f"torch=={version('torch')}")
importlib.invalidate_caches()
print(f"Installed snugfit {version('snugfit')}, with torch {version('torch')}.")
"""

SESSION = """
from snugfit.launching.session import Session

session = Session(RUN, RECIPE, bundle=$bundle, hours=11)  # $platform ends a session after 12 hours at most.
session.take_secrets(get_secret)
session.check_push(PUSH_TO)
"""
KAGGLE_RESUME = """
session.continue_from(find_all(f"runs/{NAME}"))
"""
COLAB_FLUSH = """
drive.flush_and_unmount()  # This waits until every file has reached Drive.
drive.mount(str(DRIVE))
"""

STEPS = {
    "## Plan\n\nCheck that the run fits on this machine, and estimate how long it will take.": "session.plan()",
    "## Trial\n\nRun the step that needs the most memory, so that a failure shows now.": "session.trial()",
    "## Train\n\nInterrupting this cell saves the run and stops it. Running it again resumes.": "session.train()",
    "## Try the model": "session.generate(PROMPT)",
    "## Merge\n\nWrite the tuned model as a whole, so that any server can load it.": "session.merge(MERGED)",
    "## Push\n\nUpload the merged model to Hugging Face, if `PUSH_TO` names a repository.": "session.push(PUSH_TO)",
}
