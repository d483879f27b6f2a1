"""What the tuned matmuls of hopper/ and mma/ share: all but the way operands reach the tensor cores."""
