"""Text as TF-IDF vectors of hashed character n-grams, which are runs of one to five characters.

N-grams need no tokeniser, so they serve any script, also one without spaces. Each is known only by its hash, and is
kept only if several different training texts have it. So a checkpoint holds no text, and of a rare word only the
hashes of the pieces that it shares with others.
"""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.sparse import csr_array

from ...reading.cells import as_written, factorize, to_arrow
from ...source import Indices

_LONGEST_NGRAM = 5  # spans a short word, or the end of one word and the start of the next
FEWEST_TEXTS = 3  # the least document frequency: a rarer n-gram may be private, and could only be memorised
_MOST_NGRAMS = 1 << 16  # the most frequent are kept, which bounds a checkpoint's size
_HASH_BITS = 22  # so that few rare n-grams share a hash with one that is kept
_MOST_CHARACTERS = 10_000  # the rest of a longer cell is ignored
_BLOCK_CHARACTERS = 1 << 18  # how many are hashed at once, which bounds the memory
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # that of Fibonacci hashing
_NUMBER, _LONG_NUMBER = re.compile(r"\d+"), re.compile(r"\d{5,}")  # a long one is no year, and may be a key
_SERIAL_SHARE = 0.9  # numbers are serial if this share of the texts each have a different one


class Vocabulary(NamedTuple):
    """The n-grams that count: their int32 `hashes`, and the float16 inverse document frequency of each."""

    hashes: bytes
    idf: bytes

    @classmethod
    def fit(cls, texts: Sequence[str]) -> Self:
        """Counts document frequencies. The texts must be distinct."""
        n_texts = np.zeros(1 << _HASH_BITS, np.int32)
        for counts in _ngram_counts(texts):
            np.add.at(n_texts, counts.indices, np.int32(1))
        kept = np.flatnonzero(n_texts >= FEWEST_TEXTS)
        kept = np.sort(kept[np.argsort(-n_texts[kept], kind="stable")[:_MOST_NGRAMS]])
        idf = 1 + np.log(len(texts) / n_texts[kept])
        return cls(kept.astype("<i4").tobytes(), idf.astype("<f2").tobytes())

    def vectors(self, texts: Sequence[str]) -> Iterator[csr_array]:
        """Float32 (texts, n-grams), each row of length 1 or 0, in consecutive blocks of texts."""
        hashes, idf = np.frombuffer(self.hashes, "<i4"), np.frombuffer(self.idf, "<f2").astype(np.float32)
        for counts in _ngram_counts(texts):
            x = counts[:, hashes]
            x.data = (1 + np.log(x.data)) * idf[x.indices]
            squares = csr_array((np.square(x.data), x.indices, x.indptr), x.shape)
            x.data /= np.sqrt(squares.sum(1)).repeat(np.diff(x.indptr))
            yield x


def distinct_texts(cells: Any, numbered: bool = False) -> tuple[list[str], Indices]:
    """A column's different texts, whatever their case and spacing, and each cell's position. A missing cell is "".

    A serial number would give away a row's place in a sorted table. So every long number is read as 0, and in a
    column that is `numbered` every short one too.
    """
    masked = _NUMBER if numbered else _LONG_NUMBER
    # A declared level that these cells do not use is no text of theirs, so levels are written out first.
    found, codes = factorize(as_written(to_arrow(cells)))
    texts: dict[str, int] = {}
    places = [texts.setdefault(_normalised(text, masked), len(texts)) for text in [*found, ""]]
    return [*texts], np.array(places, np.intp)[codes]


def are_numbered(texts: Sequence[str]) -> bool:
    """Whether nearly every text has a first or a last number of its own, as in "Ticket 712: no sound"."""
    numbers = [*filter(None, map(_NUMBER.findall, texts))]
    return any(len({each[at] for each in numbers}) > _SERIAL_SHARE * len(texts) for at in (0, -1))


def _normalised(text: str, masked: re.Pattern[str]) -> str:
    text = unicodedata.normalize("NFKC", text[:_MOST_CHARACTERS]).casefold()
    return " ".join(masked.sub("0", text).split())


def _ngram_counts(texts: Sequence[str]) -> Iterator[csr_array]:
    """How often each text has each hash, (texts, hashes), in consecutive blocks of texts."""
    padded = [f" {text} " for text in texts]
    lengths = np.array([*map(len, padded)], np.intp)
    starts = np.flatnonzero(np.diff(lengths.cumsum() // _BLOCK_CHARACTERS)) + 1
    for block in np.split(np.arange(len(texts)), starts):
        characters = np.frombuffer("".join(padded[at] for at in block).encode("utf-32-le"), "<u4")
        rows = np.arange(len(block), dtype=np.uint64).repeat(lengths[block])
        # A key has a text's row in its high bits and a hash in its low bits, so one sort counts them all.
        hashes, pieces = np.zeros(len(characters) + 1, np.uint64), []
        for last in range(_LONGEST_NGRAM):
            hashes = (hashes[:-1] + characters[last:]) * _MULTIPLIER
            in_one_text = rows[: len(hashes)] == rows[last:]
            pieces.append((rows[last:] << _HASH_BITS | hashes >> (64 - _HASH_BITS))[in_one_text])
        keys, counts = np.unique(np.concatenate(pieces).view(np.int64), return_counts=True)
        ends = keys.searchsorted(np.arange(len(block) + 1) << _HASH_BITS).astype(np.int32)
        columns = (keys & (1 << _HASH_BITS) - 1).astype(np.int32)
        yield csr_array((counts.astype(np.float32), columns, ends), (len(block), 1 << _HASH_BITS))
