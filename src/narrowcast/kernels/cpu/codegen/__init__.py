"""What the CPU kernels are written in: values, functions, vector idioms, and the compiler behind them."""
