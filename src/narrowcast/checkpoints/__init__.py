"""Read checkpoints into plain tensors and QTensors. One file a dialect."""
