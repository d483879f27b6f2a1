"""Read checkpoints into plain tensors and QTensors, and write them. One file a dialect."""
