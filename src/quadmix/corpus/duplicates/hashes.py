"""Hashes of texts: 128 bits that tell identical ones, and MinHash signatures that tell similar ones.

Two signatures agree in about the share of their bytes that is the Jaccard similarity of the texts' word 5-grams.
The 128 hash functions are a multiply-add each, which the compiler vectorises, so finding the words costs more.
"""

import numba
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from quadmix.base.arrays import text_buffers
from quadmix.base.hashing import document_keys, mix
from quadmix.overlap.hashes import ngrams
from quadmix.overlap.tokens import Alphabet, Hashes, alphabet, drop_symbols, max_tokens, split_words

Signatures = NDArray[np.uint8]  # [texts, PERMUTATIONS]; all zero for a text that is too short to have an n-gram

WORDS = 5  # in an n-gram
PERMUTATIONS = 128
BANDS = 16  # of 8 bytes. Texts of similarity s share a band with probability 1 − (1 − s⁸)¹⁶: 99.4% at 0.85
AGREEING = 96  # bytes of two signatures, for a similarity of 0.75: three deviations below 0.85 and five above 0.5

_MULTIPLIERS = (document_keys(0, np.arange(1, PERMUTATIONS + 1)) | np.uint64(1)).astype(np.uint32)
_C1, _C2 = np.uint64(0x87C37B91114253D5), np.uint64(0x4CF5AD432745937F)
_FIRST_BYTES = np.array([(1 << 8 * min(count, 8)) - 1 for count in range(16)], np.uint64)  # masks


def text_hashes(texts: pa.Array) -> Hashes:
    """[2, texts]: MurmurHash3 (x64, 128 bits) of each text's bytes."""
    data, offsets = text_buffers(texts)
    padded = np.concatenate([data[offsets[0] : offsets[-1]], np.zeros(16, np.uint8)])
    return _murmur(np.ndarray(len(padded) - 7, np.uint64, padded, strides=(1,)), offsets - offsets[0])


@numba.njit(cache=True, nogil=True)
def _murmur(words: Hashes, offsets: NDArray[np.int64]) -> Hashes:
    """`words[i]` is the eight bytes that start at byte i."""
    hashes = np.empty((2, len(offsets) - 1), np.uint64)
    for text in range(len(offsets) - 1):
        size = offsets[text + 1] - offsets[text]
        left, a, b = size & 15, np.uint64(0), np.uint64(0)
        tail = offsets[text + 1] - left
        for at in range(offsets[text], tail, 16):
            a = (_rotate(a ^ _rotate(words[at] * _C1, 31) * _C2, 27) + b) * np.uint64(5) + np.uint64(0x52DCE729)
            b = (_rotate(b ^ _rotate(words[at + 8] * _C2, 33) * _C1, 31) + a) * np.uint64(5) + np.uint64(0x38495AB5)
        a ^= _rotate((words[tail] & _FIRST_BYTES[left]) * _C1, 31) * _C2 ^ np.uint64(size)
        b ^= _rotate((words[tail + 8] & _FIRST_BYTES[max(left - 8, 0)]) * _C2, 33) * _C1 ^ np.uint64(size)
        a, b = _avalanche(a + b), _avalanche(a + b + b)
        hashes[0, text], hashes[1, text] = a + b, a + b + b
    return hashes


@numba.njit(cache=True, nogil=True, inline="always")
def _rotate(value: np.uint64, bits: int) -> np.uint64:
    return (value << np.uint64(bits)) | (value >> np.uint64(64 - bits))


@numba.njit(cache=True, nogil=True, inline="always")
def _avalanche(value: np.uint64) -> np.uint64:
    value = (value ^ (value >> np.uint64(33))) * np.uint64(0xFF51AFD7ED558CCD)
    value = (value ^ (value >> np.uint64(33))) * np.uint64(0xC4CEB9FE1A85EC53)
    return value ^ (value >> np.uint64(33))


def signatures(texts: pa.Array) -> Signatures:
    """Words are read as for decontamination: in any script, whatever their case, spacing and punctuation."""
    data, offsets = text_buffers(texts)
    scratch = np.empty((2, max_tokens(int(np.diff(offsets).max(initial=0)))), np.uint64)
    return _minhash(data, offsets, alphabet(), scratch)


@numba.njit(cache=True, nogil=True)
def _minhash(data: NDArray[np.uint8], offsets: NDArray[np.int64], alphabet: Alphabet, scratch: Hashes) -> Signatures:
    result, least = np.zeros((len(offsets) - 1, PERMUTATIONS), np.uint8), np.empty(PERMUTATIONS, np.uint32)
    for text in range(len(result)):
        count = split_words(data[offsets[text] : offsets[text + 1]], alphabet, scratch[0])
        found = ngrams(drop_symbols(scratch[0, :count]), WORDS, scratch[1])
        if len(found):
            least[:] = 0xFFFFFFFF
            for ngram in found:
                low, high = np.uint32(ngram), np.uint32(ngram >> np.uint64(32))
                for k in range(PERMUTATIONS):
                    least[k] = min(least[k], np.uint32(_MULTIPLIERS[k] * low + high))
            for k in range(PERMUTATIONS):  # a minimum is small, so a byte of its hash is kept
                result[text, k] = np.uint32(least[k] * np.uint32(0x9E3779B1)) >> np.uint32(24)
    return result


@numba.njit(cache=True, nogil=True, inline="always")
def band_key(band: np.uint64, number: int) -> np.uint64:
    """`band` is `signatures.view(np.uint64)[text, number]`."""
    return mix(band ^ mix(np.uint64(number)))


@numba.njit(cache=True, nogil=True, inline="always")
def are_similar(one: NDArray[np.uint8], other: NDArray[np.uint8]) -> bool:
    agreeing = np.uint8(0)
    for k in range(PERMUTATIONS):
        agreeing = np.uint8(agreeing + np.uint8(one[k] == other[k]))
    return bool(agreeing >= AGREEING)
