import json
import shutil

import pytest
from safetensors.numpy import load_file

from tests.support.checkpoints import save_tensors


@pytest.fixture
def model(checkpoint):
    """What to pass as `model` for one of the oracle's names."""
    return lambda name: name if "/" in name else checkpoint(name)


@pytest.fixture
def altered(checkpoint, tmp_path_factory):
    """A copy of a tiny checkpoint with other config keys (`...` removes one) or other tensors."""

    def copy(name, edit_tensors=None, **settings):
        folder = tmp_path_factory.mktemp("altered")
        shutil.copytree(checkpoint(name), folder, dirs_exist_ok=True)
        config = json.loads((folder / "config.json").read_text()) | settings
        kept = {key: value for key, value in config.items() if value is not ...}
        (folder / "config.json").write_text(json.dumps(kept, indent=1))
        if edit_tensors:
            tensors = load_file(checkpoint(name) / "model.safetensors")
            edit_tensors(tensors)
            save_tensors(tensors, folder / "model.safetensors", "float32")
        return folder

    return copy
