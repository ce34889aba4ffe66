"""The example notebook, in a real Jupyter kernel."""

import html
import json
from pathlib import Path

import nbformat
import pytest
from helpers import ROOT, summary
from nbclient import NotebookClient


@pytest.mark.integration
def test_the_example_notebook_runs_and_shows_its_results_in_place(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    notebook = nbformat.read(ROOT / "examples/quickstart.ipynb", as_version=4)
    updates = []

    class Client(NotebookClient):
        def process_message(self, message, cell, index):
            if message["msg_type"] == "update_display_data":
                updates.append(message["content"]["data"]["text/plain"])
            return super().process_message(message, cell, index)

    Client(notebook, timeout=900).execute()
    assert "\\u001b" not in json.dumps(notebook)

    def outputs_of(call):
        (cell,) = (cell for cell in notebook.cells if f"ivme_train.{call}(" in cell.source)
        return cell.outputs

    shown = [output.data["text/plain"] for output in outputs_of("train") if "data" in output]
    (panel,) = filter(None, shown)
    steps = summary("outputs/notebook/first")["steps"]
    assert f"{steps:,}/{steps:,}" in panel and "embedding" in panel
    assert len({update for update in updates if f"/{steps:,}" in update}) > 2

    assert any(output.get("text", "").startswith("The") for output in outputs_of("generate"))
    page = Path("outputs/notebook/sweep/report.html").read_text(encoding="utf-8")
    assert html.escape(page) in outputs_of("report")[-1].data["text/html"]
    assert Path("outputs/notebook/model/model.safetensors").exists()
