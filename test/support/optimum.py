"""Real models as optimum exports them."""

import models
import pytest


def exported(repository, task):
    """Returns the folder of optimum's export of a model, which is made once."""
    if not (folder := models.folder() / "optimum" / repository).exists():
        pytest.importorskip("optimum.exporters.onnx").main_export(
            repository, draft := folder.with_name("draft"), task=task, do_validation=False, library_name="transformers"
        )
        draft.rename(folder)
    return folder
