"""Reads each of GGML's block types. A reader gets a format's name, and its units' bytes."""

import numpy as np
from numpy.typing import NDArray

from forerun.quantization import grids, ternary_grid
from forerun.quantization.bit_fields import Bytes, fields, join_fields
from forerun.quantization.blocks import SCHEMES, Blocks


def _halves(data: Bytes) -> NDArray[np.float16]:
    return np.ascontiguousarray(data).view(np.float16)


def read_small(name: str, data: Bytes) -> Blocks:
    """Reads blocks that are stored as a scale, any minimum, any fifth bits, and codes."""
    scheme = SCHEMES[name]
    header = 4 if scheme.has_minimum else 2
    if scheme.bits == 8:
        codes = data[..., header:] ^ np.uint8(128)
    else:
        codes = fields(data[..., -16:], 4, 16)
    if scheme.bits == 5:
        codes |= np.unpackbits(data[..., header:-16], axis=2, bitorder="little") << 4
    return Blocks(scheme, codes, _halves(data[..., :header]), data[..., :0].view(np.int8))


def read_in_order(name: str, data: Bytes) -> Blocks:
    """Reads Q1_0 and Q2_0, which are a scale and then codes, from each byte's lowest bits up."""
    scheme = SCHEMES[name]
    codes = fields(data[..., 2:], scheme.bits, 1)
    return Blocks(scheme, codes, _halves(data[..., :2]), data[..., :0].view(np.int8))


def read_with_minimum(name: str, data: Bytes) -> Blocks:
    """Reads a scale, a negated minimum, 16 6-bit factors in 12 bytes, any fifth bits and codes."""
    codes = fields(data[..., -128:], 4, 32)
    if SCHEMES[name].bits == 5:
        codes |= fields(data[..., 16:48], 1, 32) << 4
    # Both are [channel, unit, scale or minimum, block]. The last four blocks' top bits are above
    # the first four's factors.
    early = data[..., 4:12].reshape(*data.shape[:2], 2, 4)
    late = fields(data[..., 12:16], 4, 4).reshape(early.shape) | early >> 6 << 4
    factors = np.concatenate([early & 63, late], axis=3).swapaxes(2, 3).reshape(*data.shape[:2], 16)
    scales = _halves(data[..., :4] ^ np.array([0, 0, 0, 128], np.uint8))
    return Blocks(SCHEMES[name], codes, scales, factors.view(np.int8))


def read_q6_k(name: str, data: Bytes) -> Blocks:
    """Reads units that are stored as the low four bits, the high two bits, factors and a scale."""
    codes = fields(data[..., :128], 4, 64)
    codes |= fields(data[..., 128:192], 2, 32) << 4
    return Blocks(SCHEMES[name], codes, _halves(data[..., 208:]), data[..., 192:208].view(np.int8))


def read_mxfp4(name: str, data: Bytes) -> Blocks:
    """Reads blocks that are stored as an exponent and codes."""
    codes = fields(data[..., 1:], 4, 16)
    return Blocks(SCHEMES[name], codes, data[..., :1], data[..., :0].view(np.int8))


def read_nvfp4(name: str, data: Bytes) -> Blocks:
    """Reads pairs of blocks that are stored as four E4M3 factors, and each group's codes."""
    blocks = len(data), 2 * data.shape[1], -1
    factors = np.where(data[..., :4] == 127, 0, data[..., :4] & 127).astype(np.int8).reshape(blocks)
    codes = fields(data[..., 4:], 4, 8).reshape(blocks)
    return Blocks(SCHEMES[name], codes, np.ones((*blocks[:2], 1), np.float32), factors)


def read_q2_k(name: str, data: Bytes) -> Blocks:
    """Reads each group's two factors in a byte, codes, a scale and a negated minimum."""
    scales = _halves(data[..., 80:] ^ np.array([0, 0, 0, 128], np.uint8))
    factors = fields(data[..., :16], 4, 1).view(np.int8)
    return Blocks(SCHEMES[name], fields(data[..., 16:80], 2, 32), scales, factors)


def read_q3_k(name: str, data: Bytes) -> Blocks:
    """Reads the codes' third bits and low two, the factors' low four and high two, and a scale."""
    codes = fields(data[..., 32:96], 2, 32)
    codes |= fields(data[..., :32], 1, 32) << 2
    factors = fields(data[..., 96:104], 4, 8) | fields(data[..., 104:108], 2, 4) << 4
    return Blocks(SCHEMES[name], codes, _halves(data[..., 108:]), factors.view(np.int8) - 32)


def read_iq4_xs(name: str, data: Bytes) -> Blocks:
    """Reads a scale, the factors' high two bits and low four, and codes."""
    factors = fields(data[..., 4:8], 4, 1) | fields(data[..., 2:4], 2, 1) << 4
    codes = fields(data[..., 8:], 4, 16)
    return Blocks(SCHEMES[name], codes, _halves(data[..., :2]), factors.view(np.int8) - 32)


def _from_grid(
    name: str, data: Bytes, indices: NDArray[np.integer], signs: Bytes, nibbles: NDArray[np.integer]
) -> Blocks:
    """Joins a grid's indices with eight signs in each byte. The unit begins with its scale."""
    scheme, signs = SCHEMES[name], np.unpackbits(signs, axis=2, bitorder="little")
    if scheme.index_bits:
        codes = grids.join(indices, signs, scheme.index_bits)
    else:  # It has room for whole codes, which are read faster.
        codes = grids.magnitudes(name)[indices].reshape(signs.shape) | signs << 3
    return Blocks(scheme, codes, _halves(data[..., :2]), (2 * nibbles + 1).astype(np.int8))


def _with_parity(sevens: NDArray[np.integer]) -> Bytes:
    """Adds the eighth sign to the low seven bits of each, which makes their number even."""
    signs = sevens.astype(np.uint8) & 127
    result: Bytes = (signs | np.bitwise_count(signs) << 7).reshape(*sevens.shape[:2], -1)
    return result


def read_xxs(name: str, data: Bytes) -> Blocks:
    """Reads IQ2_XXS and IQ3_XXS, where a word has a block's four times seven signs and its factor.

    In IQ2_XXS it follows the block's indices, and in IQ3_XXS those of all blocks.
    """
    words = np.ascontiguousarray(data[..., 2:]).view(np.uint32)
    is_iq2 = name == "iq2_xxs"
    indices, own = (words[..., ::2], words[..., 1::2]) if is_iq2 else np.split(words, [16], axis=2)
    signs = _with_parity(own[..., None] >> np.arange(0, 28, 7, dtype=np.uint32))
    return _from_grid(name, data, np.ascontiguousarray(indices).view(np.uint8), signs, own >> 28)


def read_iq2_xs(name: str, data: Bytes) -> Blocks:
    """Reads pairs of bytes that have an index of nine bits and seven signs, and then factors."""
    pairs = np.ascontiguousarray(data[..., 2:66]).view(np.uint16)
    signs, nibbles = _with_parity(pairs >> 9), fields(data[..., 66:], 4, 1)
    return _from_grid(name, data, pairs & 511, signs, nibbles)


def read_iq2_s(name: str, data: Bytes) -> Blocks:
    """Reads the indices' low bytes, signs, the indices' high two bits, and factors."""
    indices = data[..., 2:34] | fields(data[..., 66:74], 2, 1).astype(np.uint16) << 8
    return _from_grid(name, data, indices, data[..., 34:66], fields(data[..., 74:], 4, 1))


def read_iq3_s(name: str, data: Bytes) -> Blocks:
    """Reads the indices' low bytes, their ninth bits, signs, and factors."""
    indices = data[..., 2:66] | fields(data[..., 66:74], 1, 1).astype(np.uint16) << 8
    return _from_grid(name, data, indices, data[..., 74:106], fields(data[..., 106:], 4, 1))


def _triples(words: NDArray[np.uint16]) -> NDArray[np.uint16]:
    """Unpacks the four fields of three bits at the bottom of each word."""
    values = words[..., None] >> np.arange(0, 12, 3, dtype=np.uint16) & np.uint16(7)
    return values.reshape(*words.shape[:2], -1)


def read_iq1_s(name: str, data: Bytes) -> Blocks:
    """Reads a scale, the indices' low bytes, and 16 bits for each block.

    Those have the three high bits of its four indices, its factor, and the sign of its eighth.
    """
    scheme, words = SCHEMES[name], np.ascontiguousarray(data[..., 34:]).view(np.uint16)
    indices = data[..., 2:34] | _triples(words) << 8
    codes, factors = ternary_grid.join(indices, scheme.index_bits), 2 * (words >> 12) + 1
    return Blocks(scheme, codes, _halves(data[..., :2]), factors.astype(np.int8))


def read_iq1_m(name: str, data: Bytes) -> Blocks:
    """Reads the indices' low bytes, their high nibbles, and four times 16 bits.

    Each of those has four factors of three bits, and above them a quarter of the scale's bits.
    """
    scheme, words = SCHEMES[name], np.ascontiguousarray(data[..., 48:]).view(np.uint16)
    indices = data[..., :32] | fields(data[..., 32:48], 4, 1).astype(np.uint16) << 8
    factors = (2 * _triples(words) + 1).astype(np.int8)
    scales = _halves(join_fields(data[..., 49::2] >> np.uint8(4), 4, 1))
    return Blocks(scheme, ternary_grid.join(indices, scheme.index_bits), scales, factors)
