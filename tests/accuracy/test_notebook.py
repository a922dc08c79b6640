import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.pretrained
def test_the_notebook_runs_and_its_tuning_helps():
    nbformat, nbclient = map(pytest.importorskip, ("nbformat", "nbclient"))
    notebook = nbformat.read(ROOT / "examples" / "tuning.ipynb", as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": ROOT}}).execute()

    outputs = [each for cell in notebook.cells for each in cell.get("outputs", [])]
    pages = [each.get("data", {}).get("text/html", "") for each in outputs]
    whole, narrowed = (page for page in pages if "fp8-fx" in page)
    assert whole.count("<circle") == 24 and "gelu_tanh" in narrowed
    plain, tuned = map(float, re.findall(r"\d\.\d+", outputs[-1].text))
    assert 0 < tuned < plain
