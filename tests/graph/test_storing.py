import json

import pytest

from caffe_compat.graph.passes import optimised
from caffe_compat.graph.storing import pack_graph, unpack_graph
from tests.graph.rewriting import rewritten
from tests.networks import (
    CLASSIFIER,
    SIDES,
)


@pytest.mark.parametrize("text", [SIDES, CLASSIFIER], ids=["sides", "fc"])
def test_a_stored_graph_comes_back(text):
    def through_json(graph):
        packed, arrays = pack_graph(graph)
        return unpack_graph(json.loads(json.dumps(packed)), arrays)

    rewritten(text, optimised, through_json, sizes=[(12, 12)])
