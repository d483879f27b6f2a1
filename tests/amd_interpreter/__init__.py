"""An interpreter of the assembly that Triton emits for AMD GPUs, in numpy.

It follows our reading of AMD's instruction set manuals. All waves of many blocks advance together, one instruction at
a time, and every instruction finishes at once: it finds wrong values and stray addresses, but neither races nor missing
waits. Registers and shared memory start as NaN. An instruction or a modifier that it does not know is an error.
"""
