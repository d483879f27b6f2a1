"""The tuned matmul for NVIDIA chips whose matrix instruction is mma.sync: A100, RTX 30 to 50, Jetson Orin."""
