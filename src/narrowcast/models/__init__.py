"""The nn.Module classes that hold quantized weights. One that moves needs a line in compat/pickles.py."""
