"""How much of an adapter's gain a merge keeps, as docs/training.md reports it. Needs peft.

python examples/merge_quality.py [MODEL]
"""

import copy
import math
import sys
from pydoc_data.topics import topics

import peft
import torch
from transformers import AutoTokenizer

import narrowcast as nc

name = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
ids = AutoTokenizer.from_pretrained(name)("\n".join(topics[each] for each in sorted(topics))).input_ids
rows = torch.tensor(ids[: len(ids) // 256 * 256]).view(-1, 256)
rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
held_out, training = rows[:8], rows[8:48]


def loss_of(model: torch.nn.Module) -> float:
    return math.log(nc.evaluate(model, held_out).perplexity)


base = nc.load(name, format="nvfp4", dtype=torch.float32)
before = loss_of(base)
torch.manual_seed(0)
model = peft.get_peft_model(base, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-3)
for batch in training.to(base.device).split(1):
    model(batch, labels=batch).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
apart = loss_of(model)
print(f"no adapter: {before:.3f}; kept apart: {apart:.3f}")
for title, samples in (("the training text", training), ("no samples", None)):
    loss = loss_of(nc.merge_lora(copy.deepcopy(model), samples)[0])
    print(f"merged with {title}: {loss:.3f}, which keeps {(before - loss) / (before - apart):.0%}")
