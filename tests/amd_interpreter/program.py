"""A kernel's control flow, and its launch."""

import re

import numpy as np

from amd_interpreter import narrow, scalar, vector  # noqa: F401 (they register their instructions)
from amd_interpreter.assembly import decode
from amd_interpreter.memory import SWIZZLED, Memory
from amd_interpreter.registers import U32, Waves, place, set_words

_LANES_AT_ONCE = 1 << 14
_MOST_JUMPS = 1_000_000
_CONTROL = re.compile(r"s_(branch|cbranch_\w+|barrier|barrier_wait|endpgm)\b\s*(\S*)")


def _any_of(name):
    return lambda waves: waves.mask(place(name)[1]).any(1)


_IS_TAKEN = {
    "branch": lambda waves: True,
    "cbranch_scc1": lambda waves: waves.scc[:, 0],
    "cbranch_scc0": lambda waves: ~waves.scc[:, 0],
    "cbranch_vccnz": _any_of("vcc"),
    "cbranch_vccz": lambda waves: ~_any_of("vcc")(waves),
    "cbranch_execnz": _any_of("exec"),
    "cbranch_execz": lambda waves: ~_any_of("exec")(waves),
}


class Stretch:
    """Lines that always run together, and the branch, barrier or end that may follow them."""

    def __init__(self):
        self.steps, self.exit, self.label = [], None, None


class Program:
    def __init__(self, assembly, chip):
        self.chip, self.stretches, self.labels = chip, [Stretch()], {}
        self.settings = {name: int(value) for name, value in re.findall(r"\.amdhsa_(\w+) (\d+)", assembly)}
        self.lanes = 32 if self.settings.get("wavefront_size32") else 64
        fields = re.findall(r"\.offset: +(\d+)\s+\.size: +(\d+)\s+\.value_kind: +(\w+)", assembly)
        self.arguments = [(int(offset), int(size), kind) for offset, size, kind in fields]
        steps = {}
        for line in assembly.partition(".amdhsa_kernel")[0].splitlines():
            line, last = line.partition(";")[0].strip(), self.stretches[-1]
            if line.startswith(".LBB"):
                self.labels[line.removesuffix(":")] = len(self.stretches)
                self.stretches.append(Stretch())
            elif control := _CONTROL.match(line):
                last.exit, last.label = control.groups()
                self.stretches.append(Stretch())
            elif line and not line.startswith(".") and not line.endswith(":"):
                steps[line] = steps.get(line) or decode(line, chip)
                last.steps.append((line, steps[line]))

    def launch(self, memory, arguments_address, blocks, block_waves, shared_bytes):
        at_once = max(1, _LANES_AT_ONCE // (block_waves * self.lanes))
        for first in range(0, blocks, at_once):
            count = min(at_once, blocks - first)
            waves = Waves(count * block_waves, self.lanes)
            block, wave = np.divmod(np.arange(count * block_waves)[:, None], block_waves)
            waves.memory = memory
            waves.shared, starts = _one_each(count, shared_bytes + self.settings["group_segment_fixed_size"])
            waves.shared_start = starts[block]
            waves.private, starts = _one_each(waves.active.size, self.settings["private_segment_fixed_size"])
            waves.private_start = starts.reshape(waves.shape)
            self._set_first_registers(waves, arguments_address, first + block, wave)
            with np.errstate(all="ignore"):
                self._run(waves, block_waves)

    def _set_first_registers(self, waves, arguments_address, block, wave):
        def put(text, *values):
            set_words(waves, text, np.stack(np.broadcast_arrays(*values, block), -1)[..., :-1].astype(U32))

        at = 0
        if self.settings.get("user_sgpr_private_segment_buffer"):
            put("s[0:3]", 0, SWIZZLED, 0, 0)
            at = 4
        at += 2 * (self.settings["user_sgpr_dispatch_ptr"] + self.settings["user_sgpr_queue_ptr"])
        # Arguments that the chip may preload are also loaded by a kernel's first lines.
        put(f"s[{at}:{at + 1}]", arguments_address & 0xFFFFFFFF, arguments_address >> 32)
        put("v0", wave * self.lanes + waves.lane)
        if self.chip.startswith("gfx12"):
            put("ttmp[7:9]", 0, wave << 25, block)
        else:
            at = self.settings["user_sgpr_count"]
            put(f"s[{at}:{at + 3}]", block, 0, 0, 0)

    def _run(self, waves, block_waves):
        """The waves that are furthest behind go next, so that they meet the others again."""
        at = np.zeros(waves.shape[0], int)
        waiting, ended = np.zeros((2, waves.shape[0]), bool)
        for _ in range(_MOST_JUMPS):
            if ended.all():
                return
            waiting &= ~(waiting | ended).reshape(-1, block_waves).all(1).repeat(block_waves)
            here = at[~waiting & ~ended].min()
            running, stretch = (at == here) & ~waiting & ~ended, self.stretches[here]
            waves.select(running, ended)
            for line, step in stretch.steps:
                try:
                    step(waves)
                except Exception as error:
                    raise type(error)(f"{error}, in `{line}`") from error
            at[running] += 1
            if stretch.exit == "endpgm":
                ended |= running
            elif stretch.exit in ("barrier", "barrier_wait"):
                waiting |= running
            elif stretch.exit:
                at[running & _IS_TAKEN[stretch.exit](waves)] = self.labels[stretch.label]
        raise TimeoutError("the kernel does not end")


def _one_each(count, size):
    """Memory for each of some blocks or lanes, with a gap after it."""
    starts = np.arange(count) * (2 * size)
    return Memory(starts, size), starts
