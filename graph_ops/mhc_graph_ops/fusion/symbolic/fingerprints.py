"""Arithmetic modulo a large prime, which tells whether two rational functions are the same.

Each unknown gets an arbitrary residue, and an expression's fingerprint is its value at those residues. Two spellings of
one function, such as `a / (a + b)` and `1 / (1 + b / a)`, get the same fingerprint. Two different functions almost
surely do not (the Schwartz-Zippel lemma), however close their values are: an epsilon of 1e-20 in the wrong place shows
as clearly as any other change.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
import math

from mhc_graph_ops.fusion.findings import NoMatchError

__all__ = ["PRIME", "fingerprint_of", "inverse", "residue", "unused_fingerprint"]

PRIME = 2**62 - 57

_serial = itertools.count()


def fingerprint_of(*key: object) -> int:
    """An arbitrary residue, which is the same whenever `key` is."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest()) % PRIME


def unused_fingerprint() -> int:
    return fingerprint_of(next(_serial))


@functools.lru_cache(maxsize=1024)
def residue(number: float) -> int:
    """A float, exactly, modulo the prime."""
    if not math.isfinite(number):
        raise NoMatchError("has a constant that is not finite")
    numerator, denominator = number.as_integer_ratio()
    return numerator * inverse(denominator) % PRIME


@functools.lru_cache(maxsize=4096)
def inverse(number: int) -> int:
    if number % PRIME == 0:
        raise NoMatchError("divides by zero")
    return pow(number, -1, PRIME)
