import pytest
from hypothesis import strategies as st


@pytest.fixture(scope="session")
def damage():
    """Overwrite, insert and cut bytes, drawn through hypothesis's `data`; half of the time within the header."""

    def damaged(content, data):
        content = bytearray(content)
        for _ in range(data.draw(st.integers(1, 3))):
            start = data.draw(st.integers(0, 32) | st.integers(0, len(content)))
            new = data.draw(st.binary(max_size=4))
            content[start : start + data.draw(st.sampled_from([len(new), len(new), 0, len(content)]))] = new
        return bytes(content)

    return damaged
