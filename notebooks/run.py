"""Execute the tutorials on their real models, and store the outputs in them.

python notebooks/run.py                      # all of them
python notebooks/run.py notebooks/5-gates.ipynb
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient

HERE = Path(__file__).resolve().parent
QUIET = {"WORKBENCH_PROGRESS": "0", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_HUB_VERBOSITY": "error"}
# A warning keeps its message and loses the path of the kernel's scratch file. tqdm's wish for widgets goes.
SETUP = (
    "import warnings; warnings.filterwarnings('ignore', 'IProgress not found'); "
    "warnings.formatwarning = lambda text, kind, *_: f'{kind.__name__}: {text}\\n'"
)


def execute(path: Path) -> None:
    """Run one notebook in a scratch copy of the inputs. If a cell fails, the file stays as it was."""
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as scratch:
        for name in ("data", "recipes", "circuits"):
            if (HERE.parent / name).is_dir():
                shutil.copytree(HERE.parent / name, Path(scratch, name))
        Path(scratch, "notebooks").mkdir()
        client = NotebookClient(
            notebook,
            record_timing=False,
            coalesce_streams=True,
            extra_arguments=[f"--IPKernelApp.code_to_run={SETUP}"],
        )
        client.execute(cwd=Path(scratch, "notebooks"), env=os.environ | QUIET)
    notebook.metadata.language_info = {"name": "python"}
    nbformat.write(notebook, path)


if __name__ == "__main__":
    for path in [Path(name) for name in sys.argv[1:]] or sorted(HERE.glob("*.ipynb")):
        print(path.name, flush=True)
        execute(path)
