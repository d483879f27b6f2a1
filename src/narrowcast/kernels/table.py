"""The kernel table: the one place that says what runs where. Of the entries that fit, the first serves."""

from narrowcast.kernels.cpu.entries import CPU
from narrowcast.kernels.hopper.entries import HOPPER
from narrowcast.kernels.mma.entries import MMA
from narrowcast.kernels.portable.cast_entries import CASTS
from narrowcast.kernels.portable.compute_entries import COMPUTE
from narrowcast.kernels.portable.entries import (
    CANONICAL_SLABS,
    FRAGMENT_SLABS,
    INPUT_GRADIENT,
    NATIVE_LINEAR,
    UNPACK,
    WIDENED_LINEAR,
)
from narrowcast.kernels.portable.step_entries import STEP
from narrowcast.kernels.portable.tuning_entries import GATE_GRADIENT, LORA, WEIGHT_GRADIENT
from narrowcast.kernels.reference.entries import REFERENCE
from narrowcast.kernels.vendor.entries import VENDOR, VENDOR_STEP

TABLE = (
    *VENDOR,
    *VENDOR_STEP,
    *HOPPER,
    *NATIVE_LINEAR,
    FRAGMENT_SLABS,
    *MMA,
    CANONICAL_SLABS,
    *WIDENED_LINEAR,
    *UNPACK,
    *INPUT_GRADIENT,
    *WEIGHT_GRADIENT,
    GATE_GRADIENT,
    LORA,
    *CASTS,
    *COMPUTE,
    *STEP,
    *CPU,
    *REFERENCE,
)
