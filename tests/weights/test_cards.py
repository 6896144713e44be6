import hashlib

import pytest

from caffe_compat.models import WEIGHTS


@pytest.mark.parametrize(
    ("model", "most_bytes"), [("edges", 12_000_000), ("edges-large", 2_000_000), ("motion", 16_000_000)]
)
def test_a_card_is_of_the_included_weights(model, most_bytes):
    content = (WEIGHTS / f"{model}.caffemodel").read_bytes()
    assert hashlib.sha256(content).hexdigest() in (WEIGHTS / f"{model}.md").read_text(encoding="utf-8")
    assert len(content) <= most_bytes
