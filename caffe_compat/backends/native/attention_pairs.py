"""Scales attention's operands to int16, for a chunk of keys at a time."""

from collections.abc import Callable

from caffe_compat.backends.native.pairs import TINY
from caffe_compat.backends.native.simd import LINE, Code, Pointer, Value

# A query or a key is scaled to this length, so no score can overflow.
_LENGTH = 32000
# The largest share of a chunk. The values get the rest of an int32.
_SHARE_RANGE = 2**12

Place = Callable[[Value], Pointer]


class AttentionInPairs:
    """It takes the scratch memory up to `end`. A packed query or key is followed by the factor that restores it."""

    def __init__(self, code: Code, depth: int, keys: int, width: int) -> None:
        self._code, self._depth, self._keys, self._width = code, depth, keys, width
        self._row = depth // 2 + LINE
        self._values = code.scratch + keys * self._row
        self._value_scales = self._values + keys // 2 * depth
        self._share_scales = self._value_scales + depth
        self.end = self._share_scales + width

    def key(self, number: Value) -> Pointer:
        return self._code.scratch + number * self._row

    def values(self, pair: Value) -> Pointer:
        """Those of two keys, interleaved."""
        return self._values + pair * self._depth

    def query(self, source: Pointer) -> Pointer:
        """It stays there until the next query or chunk is packed."""
        self._pack_row(self._code.scratch, source)
        return self._code.scratch

    def pack_chunk(self, sources: Pointer, values_after: int) -> None:
        """`sources` is a table of the keys, whose values lie so many words further on."""
        code = self._code
        with code.loop(self._keys) as key:
            self._pack_row(self.key(key.index), code.get(sources, key.index))
        with code.loop(self._depth, step=code.lanes) as channel:
            self._pack_pairs(
                lambda key: code.get(sources, key) + (channel.index + values_after),
                lambda pair: self.values(pair) + channel.index,
                code.integer(self._keys),
                2**31 // (self._keys * _SHARE_RANGE) - 1,
                self._value_scales + channel.index,
            )

    def pack_shares(self, shares: Pointer, count: Value) -> None:
        """In place. After an odd `count` of rows comes one that meets only zeros."""
        with self._code.loop(self._width, step=self._code.lanes) as query:

            def row(number: Value) -> Pointer:
                return shares + (number * self._width + query.index)

            self._pack_pairs(row, row, count, _SHARE_RANGE, self._share_scales + query.index)

    def unscaled(self, sums: Value, query: Value, channel: Value) -> Value:
        code = self._code
        return (
            code.from_int32(sums) * code.broadcast(self._share_scales + query) * code.load(self._value_scales + channel)
        )

    def _pack_row(self, target: Pointer, source: Pointer) -> None:
        code = self._code
        with code.loop(self._depth, [code.splat(TINY)], step=code.lanes) as channel:
            channel.values[0] += (x := code.load(source + channel.index)) * x
        scale = code.root(code.across(Value.__add__, channel.values[0])) * (1 / _LENGTH)
        gain = code.splat(1) / scale
        with code.loop(self._depth, step=code.lanes) as channel:
            code.store(target + channel.index // 2, code.to_int16(code.load(source + channel.index) * gain))
        code.store(target + self._depth // 2, scale)

    def _pack_pairs(self, source: Place, target: Place, count: Value, limit: int, scales: Pointer) -> None:
        """Each lane of `count` vectors is scaled so that its largest is `limit`."""
        code = self._code
        with code.loop(count, [code.splat(TINY)]) as row:
            row.values[0] = code.magnitude(code.load(source(row.index))).at_least(row.values[0])
        code.store(scales, row.values[0] * (1 / limit))
        gain = code.splat(limit) / row.values[0]
        with code.loop(count, step=2) as row:
            code.store(
                target(row.index // 2), code.to_pairs(*(code.load(source(row.index + n)) * gain for n in (0, 1)))
            )
