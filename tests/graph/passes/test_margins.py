from hypothesis import given
from hypothesis import strategies as st

from caffe_compat.graph import ops
from caffe_compat.graph.passes.margins import narrow_margins
from tests.graph.rewriting import kinds, rewritten
from tests.networks import (
    RESIDUAL,
    SIDES,
    conv,
    data,
    pool,
    relu,
)


def test_a_wide_pad_is_narrowed():
    graph = rewritten(SIDES, narrow_margins, sizes=[(1, 1), (8, 9), (10, 11)])
    assert graph.nodes[0].op.window.before == (7, 7)
    assert sum(isinstance(node.op, ops.RepeatLines) for node in graph.nodes) >= 2


def test_an_ordinary_pad_is_not():
    assert "RepeatLines" not in kinds(rewritten(RESIDUAL, narrow_margins))


STEPS = st.one_of(
    st.tuples(st.just("conv"), st.sampled_from([1, 2, 3, 5]), st.integers(1, 2), st.integers(0, 9)),
    st.tuples(st.sampled_from(["MAX", "AVE"]), st.integers(2, 3), st.just(2), st.integers(0, 1)),
)


@given(st.integers(10, 40), st.integers(1, 3), st.lists(STEPS, min_size=2, max_size=5))
def test_margins_hold_for_any_chain_and_size(pad, stride, steps):
    text = data(1, 2, 160, 160) + conv("b0", "data", 3, 3, pad, f"stride: {stride}") + relu("b0")
    for index, (kind, kernel, step, step_pad) in enumerate(steps):
        names = f"b{index + 1}", f"b{index}"
        if kind == "conv":
            text += conv(*names, 3, kernel, step_pad, f"stride: {step}") + relu(names[0])
        else:
            text += pool(*names, kernel, step, f"pool: {kind} pad: {step_pad}")
    outputs = [f"b{index}" for index in range(len(steps) + 1)]
    rewritten(text, narrow_margins, outputs=outputs, sizes=[(160 + 2 * more, 161 + 2 * more) for more in range(3)])
