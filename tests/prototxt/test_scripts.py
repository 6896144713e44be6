import pytest

from caffe_compat.models import PROTOTXT
from caffe_compat.prototxt.scripts import heading, scripted_files, scripted_folders


@pytest.mark.parametrize("folder", scripted_folders())
def test_files_are_in_step_with_their_script(folder):
    texts = {path: path.read_text(encoding="utf-8") for path in (PROTOTXT / folder).rglob("*.prototxt")}
    written = {path: text for path, text in texts.items() if text.startswith(heading(folder))}
    wanted = scripted_files(folder)
    stale = sorted(path.name for path in written.keys() | wanted.keys() if written.get(path) != wanted.get(path))
    assert not stale, f"run: python -m caffe_compat.prototxt.scripts {folder}"
