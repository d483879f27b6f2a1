"""Compare the default scale rule with "mse" on a real model: the weights' squared error, and perplexity.

The text is the start of Python's language reference, as the standard library ships it.
"""

from pydoc_data.topics import topics

import torch
from transformers import AutoTokenizer

import narrowcast as nc

MODEL, WINDOWS, WINDOW = "HuggingFaceTB/SmolLM2-135M-Instruct", 16, 512

text = "\n".join(topics[name] for name in sorted(topics))[: 8 * WINDOWS * WINDOW]
ids = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt", verbose=False).input_ids[0]
windows = ids[: WINDOWS * WINDOW].view(WINDOWS, 1, WINDOW)
original = nc.load(MODEL, dtype=torch.float32)


@torch.no_grad()
def perplexity(model: torch.nn.Module) -> float:
    losses = [model(window, labels=window).loss for window in windows.to(original.device)]
    return torch.stack(losses).mean().exp().item()


print(f"unquantized: perplexity {perplexity(original):.2f}")
for format in ("nvfp4", "mxfp4"):
    for rule in (None, "mse"):
        model = nc.quantize_model(nc.load(MODEL, dtype=torch.float32), format, scale_rule=rule)
        error = sum(
            (weight.dequantize() - original.get_parameter(name)).square().sum().item()
            for name, weight in model.named_parameters()
            if isinstance(weight, nc.QTensor)
        )
        print(f"{format}, {rule or 'default'}: squared error {error:.0f}, perplexity {perplexity(model):.2f}")
