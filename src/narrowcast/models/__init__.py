"""The nn.Module classes that hold quantized weights. Pickles name these files, so they stay where they are."""
