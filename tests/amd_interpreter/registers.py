"""The state of many waves, and operands as functions that read or write it."""

import re

import numpy as np

U32, U64, F32 = np.uint32, np.uint64, np.float32
TYPES = {
    f"{letter}{bits}": np.dtype(f"{kind}{bits // 8}")
    for letter, kind in zip("buif", "uuif", strict=True)
    for bits in (16, 32, 64)
}
_UNSET = 0x7FFF7FFF  # NaN in 32 bits and in 16
_VCC, _TTMP, _M0, _NULL, _EXEC = 106, 108, 124, 125, 126
_FILES = {"v": ("v", 0), "a": ("v", 256), "s": ("s", 0), "ttmp": ("s", _TTMP)}
_NAMED = {
    **{"vcc": (_VCC, 2), "vcc_lo": (_VCC, 1), "vcc_hi": (_VCC + 1, 1), "m0": (_M0, 1), "null": (_NULL, 1)},
    **{"exec": (_EXEC, 2), "exec_lo": (_EXEC, 1), "exec_hi": (_EXEC + 1, 1)},
    **{"flat_scratch_lo": (102, 1), "flat_scratch_hi": (103, 1)},
}
_REGISTER = re.compile(r"(v|a|s|ttmp)(?:(\d+)|\[(\d+):(\d+)\])(?:\.[lh])?")
# Shift and width.
FIELDS = {"DWORD": (0, 32), "WORD_0": (0, 16), "WORD_1": (16, 16), **{f"BYTE_{at}": (8 * at, 8) for at in range(4)}}


class Waves:
    """A vector register is an array [waves, lanes] and a scalar one [waves, 1]. They are replaced, never changed."""

    def __init__(self, count, lanes):
        self.shape, self.lane = (count, lanes), np.arange(lanes)
        self.v = [np.full(self.shape, _UNSET, U32)] * 512
        self.s = [np.full((count, 1), _UNSET, U32)] * 128
        self.s[_EXEC] = self.s[_EXEC + 1] = np.full((count, 1), 0xFFFFFFFF, U32)
        self.scc = np.zeros((count, 1), bool)
        self.saturates = False  # the mode bit FP16_OVFL
        self.select(np.ones(count, bool), np.zeros(count, bool))

    def select(self, running, ended):
        """From here on, only the `running` waves execute."""
        self.running, self._ended = running[:, None], ended[:, None]
        self._all_run = bool((running | ended).all())
        self._follow_exec()

    def _follow_exec(self):
        self.active = self.mask(_EXEC) & self.running
        self._all_active = bool((self.active | self._ended).all())

    def mask(self, at):
        """A bit for each lane, from one or two scalar registers."""
        words = np.concatenate(self.s[at : at + self.shape[1] // 32], 1)
        return np.unpackbits(words.view(np.uint8), 1, bitorder="little").view(bool)

    def set_mask(self, at, bits):
        for word, value in enumerate(np.packbits(bits & self.active, 1, bitorder="little").view(U32).T):
            self.set("s", at + word, value[:, None])

    def set_scc(self, value):
        self.scc = np.where(self.running, value, self.scc)

    def set(self, file, at, value):
        if file == "v":
            is_whole = self._all_active and value.shape == self.shape
            self.v[at] = value if is_whole else np.where(self.active, value, self.v[at])
        elif at != _NULL:
            is_whole = self._all_run and value.shape == self.running.shape
            self.s[at] = value if is_whole else np.where(self.running, value, self.s[at])
            if at >= _EXEC:
                self._follow_exec()


def is_register(text):
    return text in _NAMED or _REGISTER.fullmatch(text) is not None


def place(text):
    """The file, first index and count of the registers that an operand names."""
    if text in _NAMED:
        return "s", *_NAMED[text]
    if (match := _REGISTER.fullmatch(text)) is None:
        raise ValueError(f"{text} is no register")
    file, start = _FILES[match[1]]
    first, last = int(match[2] or match[3]), int(match[2] or match[4])
    return file, start + first, last - first + 1


def words(text, kind="b32"):
    """A reader of an operand's 32-bit words, as a list."""
    if text not in ("off", "null") and is_register(text):
        file, first, count = place(text)
        return lambda waves: getattr(waves, file)[first : first + count]
    if "." in text:  # an inline float has the width of its operand
        bits = int.from_bytes(np.array(float(text), f"f{TYPES[kind].itemsize}").tobytes(), "little")
    else:
        bits = 0 if text in ("off", "null") else int(text, 0)
    constant = [np.full((1, 1), bits >> shift & 0xFFFFFFFF, U32) for shift in (0, 32)]
    return lambda waves: constant


def source(text, kind, field="DWORD"):
    """A reader of an operand as a type, with its modifiers applied. `field` selects a part of its register."""
    dtype = TYPES[kind]
    unsigned, sign = np.dtype(f"u{dtype.itemsize}"), 1 << 8 * dtype.itemsize - 1
    if match := re.fullmatch(r"-([^\d].*)|neg\((.*)\)", text):
        inner = source(match[1] or match[2], kind, field)
        return lambda waves: (inner(waves).view(unsigned) ^ sign).view(dtype)
    if text.startswith("|"):
        inner = source(text.strip("|"), kind, field)
        return lambda waves: (inner(waves).view(unsigned) & sign - 1).view(dtype)
    extended = np.int32 if text.startswith("sext(") else U32
    text = text.removeprefix("sext(").removesuffix(")")
    read, (shift, width) = words(text, kind), FIELDS["WORD_1" if text.endswith(".h") else field]
    if dtype.itemsize == 8:
        return lambda waves: (read(waves)[0] | read(waves)[1].astype(U64) << 32).view(dtype)
    if width == 32:
        return lambda waves: read(waves)[0].astype(unsigned, copy=False).view(dtype)
    above = 32 - shift - width
    return lambda waves: ((read(waves)[0] << above).view(extended) >> 32 - width).astype(unsigned).view(dtype)


def destination(text, kind, field="DWORD", keeps_rest=False):
    """A writer of values of a type. They fill `field` of the register, and the rest is kept or cleared."""
    (file, first, _), dtype = place(text), TYPES[kind]
    shift, width = FIELDS[field]
    mask = (1 << width) - 1 << shift

    def write(waves, values):
        bits = values.astype(dtype, copy=False).view(f"u{dtype.itemsize}")
        low = bits.astype(U32, copy=False)
        if width < 32:
            low = low << shift & mask | (waves.v[first] & ~U32(mask) if keeps_rest else 0)
        waves.set(file, first, low)
        if dtype.itemsize == 8:
            waves.set(file, first + 1, (bits >> 32).astype(U32))

    return write


def lane_bytes(text):
    """A reader of each lane's registers as [waves, lanes, bytes]."""
    read = words(text)
    return lambda waves: np.stack([np.broadcast_to(word, waves.shape) for word in read(waves)], -1).view(np.uint8)


def set_words(waves, text, values):
    """Write `values`, [waves, lanes, as many of any type as fill the registers]."""
    file, first, count = place(text)
    for at, word in zip(range(count), np.ascontiguousarray(np.moveaxis(values.view(U32), -1, 0)), strict=True):
        waves.set(file, first + at, word)
