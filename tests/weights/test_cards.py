import hashlib

import pytest

from caffe_compat.models import WEIGHTS

MOST_MEGABYTES = {"edges": 12, "edges-large": 2, "motion": 16, "moving-objects": 16, "two-stream": 12}


@pytest.mark.parametrize("model", sorted(path.stem for path in WEIGHTS.glob("*.caffemodel")))
def test_a_card_is_of_the_included_weights(model):
    content = (WEIGHTS / f"{model}.caffemodel").read_bytes()
    assert hashlib.sha256(content).hexdigest() in (WEIGHTS / f"{model}.md").read_text(encoding="utf-8")
    assert len(content) <= MOST_MEGABYTES[model] * 1_000_000
