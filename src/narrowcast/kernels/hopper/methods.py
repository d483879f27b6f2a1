"""The methods of the Hopper matmul: where its weight operand comes from."""

FRAGMENTS_16 = "fragments"  # codes in fragment order, decoded to 16 bits in registers
FRAGMENTS_8 = "fp8 fragments"  # MXFP4 in its FP8 fragment order, decoded to e4m3 in registers
WIDENED = "widened"  # canonical codes, decoded to 16 bits in registers
SHARED = "shared"  # canonical FP8 codes, multiplied as they lie in shared memory
