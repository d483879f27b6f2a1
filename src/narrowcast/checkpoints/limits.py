"""Bounds on what a checkpoint may ask of its reader. Each lies well above what published models need."""

import math
import re
import time
from collections.abc import Iterable

import regex

from narrowcast.errors import CheckpointError

CONFIG_BYTES = 32_000_000
INDEX_BYTES = 128_000_000
HEADER_BYTES = 32_000_000
TENSORS = 2_000_000
NAME_LENGTH = 1_000
NESTING = 64
MODULES_A_TENSOR, SPARE_MODULES = 8, 5_000  # modules and parameters that a config may build
COMPUTED_BYTES = 2_000_000_000  # of masks and position tables, which a model makes itself
PATTERN_CHARACTERS = 200_000  # of all of a config's regexes together
PATTERN_REPEATS = 10_000  # a regex's counts, as in a{5}, multiplied: compiling unrolls them
PATTERN_SECONDS = 2.0
_SECONDS_A_NAME = 0.001  # added to that for each name matched

# Config classes loop over these, or allocate by them, before any shape can be compared.
_LARGEST = (
    (re.compile(r"(^|_)(layers|depths?|stages)$|(^|_)(n|num)_(\w+_)?(layer|blocks)$|^(num_)?layers_"), 10_000),
    (re.compile(r"first_k_dense_replace|attention_types|window_kernel_size"), 10_000),
    (re.compile(r"^_?num_(labels|classes)$"), 250_000),
    (re.compile(r"(experts|heads|codebooks)$"), 2_000_000),
    (re.compile(r"(_size|_dim|_positions|_embeddings)$"), 2**40),
)


def check_size(what: object, size: int, limit: int, unit: str = "bytes") -> None:
    if size > limit:
        raise CheckpointError(f"{what} has {size:,} {unit}; the limit is {limit:,}")


def check_names(where: object, names: list[str]) -> None:
    check_size(where, len(names), TENSORS, "tensors")
    check_size(f"a tensor's name in {where}", max(map(len, names), default=0), NAME_LENGTH, "characters")


def check_config(where: object, value: object, key: str = "", depth: int = 0) -> None:
    check_size(where, depth, NESTING, "levels of nesting")
    if isinstance(value, dict):
        for inner, each in value.items():
            check_config(where, each, inner, depth + 1)
    elif isinstance(value, list):
        for each in value:
            check_config(where, each, key, depth + 1)
    elif isinstance(value, int | float) and value > 10_000:
        limit = next((limit for pattern, limit in _LARGEST if pattern.search(key)), math.inf)
        if value > limit:
            raise CheckpointError(f"{where} has {key} = {value}; the limit is {limit:,}")


class Patterns:
    """A config's regexes, which share one allowance of time."""

    def __init__(self, patterns: Iterable[str]) -> None:
        patterns = list(patterns)
        check_size("config.json", sum(map(len, patterns)), PATTERN_CHARACTERS, "characters of regexes")
        self._compiled = {pattern: _compiled(pattern) for pattern in patterns}
        self._seconds = PATTERN_SECONDS

    def first_match(self, name: str) -> str | None:
        """The first pattern that matches the start of `name`."""
        deadline = time.thread_time() + self._seconds + _SECONDS_A_NAME
        for pattern, compiled in self._compiled.items():
            try:
                found = compiled.match(name, timeout=PATTERN_SECONDS)
                self._seconds = deadline - time.thread_time()
                if self._seconds < 0:
                    raise TimeoutError
            except TimeoutError:
                raise CheckpointError(
                    f"config.json has the regex {pattern!r:.200}, which passes the limit of {PATTERN_SECONDS:g} "
                    "seconds for matching names"
                ) from None
            if found:
                return pattern
        return None


def _compiled(pattern: str) -> "regex.Pattern[str]":
    counts = (max(float(count), 1) for count in re.findall(r"\{(\d+)", "".join(pattern.split())))
    if math.prod(counts) > PATTERN_REPEATS:
        raise CheckpointError(f"config.json has the regex {pattern!r:.200}; the limit is {PATTERN_REPEATS:,} repeats")
    try:
        return regex.compile(pattern, cache_pattern=False)
    except (regex.error, RecursionError, OverflowError, ValueError) as error:
        raise CheckpointError(f"config.json has the target {pattern!r:.200}, which is no regex: {error}") from error
