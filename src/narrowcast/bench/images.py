"""One step of a diffusion transformer with random weights and a few of its blocks, beside bf16 and torchao."""

import copy
import importlib
import importlib.util
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from narrowcast import extras
from narrowcast.bench.case import Case, Settings
from narrowcast.bench.cell import OURS, Cell
from narrowcast.bench.timing import time_to_the_end
from narrowcast.fusion import fusion_options
from narrowcast.weights.quantize_model import quantize_model

BF16, TORCHAO = "bf16", "torchao float8"
_FP8 = "fp8_e4m3:row"
_TOLERANCE = 0.15  # relative L2 from the exact model; each of the layers in a row adds up to 0.04

Random = Callable[..., Tensor]


class Sizes(NamedTuple):
    heads: int  # of 128 values
    blocks: int
    grid: tuple[int, int, int]  # of patches: frames, rows and columns
    text: int  # tokens


class Denoiser(NamedTuple):
    title: str
    sizes: Sizes
    class_name: str  # in diffusers
    config: Callable[[Sizes], dict[str, int]]
    inputs: Callable[[Sizes, Random], dict[str, object]]


def _flux_inputs(sizes: Sizes, random: Random) -> dict[str, object]:
    places = torch.cartesian_prod(*map(torch.arange, sizes.grid)).to(random(1))
    return {
        "hidden_states": random(1, len(places), 64),
        "encoder_hidden_states": random(1, sizes.text, 4096),
        "pooled_projections": random(1, 768),
        "timestep": random(1).fill_(0.5),
        "img_ids": places,
        "txt_ids": places.new_zeros(sizes.text, 3),
    }


def _wan_inputs(sizes: Sizes, random: Random) -> dict[str, object]:
    frames, rows, cols = sizes.grid
    return {
        "hidden_states": random(1, 16, frames, 2 * rows, 2 * cols),
        "encoder_hidden_states": random(1, sizes.text, 4096),
        "timestep": random(1).fill_(500),
    }


def _qwen_image_inputs(sizes: Sizes, random: Random) -> dict[str, object]:
    return {
        "hidden_states": random(1, math.prod(sizes.grid), 64),
        "encoder_hidden_states": random(1, sizes.text, 3584),
        "timestep": random(1).fill_(0.5),
        "img_shapes": [sizes.grid],
    }


DENOISERS = {
    "flux": Denoiser(
        "Flux at 1024 x 1024",
        Sizes(24, 4, (1, 64, 64), 512),
        "FluxTransformer2DModel",
        lambda sizes: {"num_single_layers": 2 * sizes.blocks},
        _flux_inputs,
    ),
    "wan": Denoiser(
        "Wan 14B, 17 frames of 480 x 832",
        Sizes(40, 4, (5, 30, 52), 512),
        "WanTransformer3DModel",
        lambda sizes: {"ffn_dim": 13824 * sizes.heads // 40 // 16 * 16},
        _wan_inputs,
    ),
    "qwen-image": Denoiser(
        "Qwen-Image at 1024 x 1024",
        Sizes(24, 8, (1, 64, 64), 256),
        "QwenImageTransformer2DModel",
        lambda sizes: {},
        _qwen_image_inputs,
    ),
}
TINY = Sizes(1, 1, (1, 8, 16), 4)  # without a GPU, only to show that the cases run


def random_model(denoiser: Denoiser, sizes: Sizes, device: torch.device, dtype: torch.dtype) -> nn.Module:
    kind = getattr(extras.require("diffusers", "diffusers"), denoiser.class_name)
    torch.manual_seed(0)
    with device:
        model: nn.Module = kind(num_attention_heads=sizes.heads, num_layers=sizes.blocks, **denoiser.config(sizes))
    return nn.Module.to(model, dtype).eval()  # diffusers' own warns of the layers that it loads in float32


def random_inputs(denoiser: Denoiser, sizes: Sizes, device: torch.device, dtype: torch.dtype) -> dict[str, object]:
    generator = torch.Generator(device).manual_seed(0)
    return denoiser.inputs(sizes, partial(torch.randn, device=device, dtype=dtype, generator=generator))


def with_torchao(model: nn.Module) -> nn.Module:
    """Scales by row, as ours. Its own settings for Inductor would reach the other contenders too."""
    torchao = importlib.import_module("torchao.quantization")
    config = torchao.Float8DynamicActivationFloat8WeightConfig(granularity=torchao.PerRow(), set_inductor_config=False)
    torchao.quantize_(model, config)
    return model


@torch.no_grad()
def measure(denoiser: Denoiser, is_compiled: bool, case: Case, settings: Settings) -> Iterator[Cell]:
    """Errors are from the exact model: our weights, with nothing else rounded."""
    device, on_gpu = settings.device, settings.device.type == "cuda"
    sizes = denoiser.sizes if on_gpu else TINY
    dense = random_model(denoiser, sizes, device, settings.dtype)
    inputs = random_inputs(denoiser, sizes, device, settings.dtype)
    quantized = partial(quantize_model, format=case.format, progress=lambda *_: None)
    ours = quantized(copy.deepcopy(dense))
    exact = ours(**inputs).sample.float()
    models = {OURS: quantized(ours, activations=case.activations, compute=case.compute), BF16: dense}
    if TORCHAO in case.peers and on_gpu and importlib.util.find_spec("torchao"):
        models[TORCHAO] = with_torchao(copy.deepcopy(dense))
    if is_compiled and on_gpu:
        torch.compiler.reset()  # a block's code may be compiled only so many times
        for name, model in models.items():
            options = fusion_options() if name == OURS else None
            model.compile_repeated_blocks(fullgraph=True, options=options)  # type: ignore[operator]
    steps = {name: partial(model, **inputs) for name, model in models.items()}
    errors = {name: float((step().sample - exact).norm() / exact.norm()) for name, step in steps.items()}
    yield case.cell(
        settings,
        n=128 * sizes.heads,
        k=0,
        m=math.prod(sizes.grid),
        microseconds=time_to_the_end(steps, device),
        peers=[name for name in models if name != OURS],
        errors={name: error if math.isfinite(error) else None for name, error in errors.items()},
        wrong=[] if errors[OURS] < _TOLERANCE else [OURS],
    )


def _cases(name: str, is_compiled: bool) -> list[Case]:
    run = partial(measure, DENOISERS[name], is_compiled)
    stem, title = name + "-eager" * (not is_compiled), DENOISERS[name].title + ", eager" * (not is_compiled)
    peers = (BF16, TORCHAO) if is_compiled else (BF16,)
    return [
        Case(f"{stem}-fp8", f"{title}: FP8 on both sides", run, _FP8, _FP8, peers=peers),
        Case(f"{stem}-8bit", f"{title}: NVFP4 in 8 bits", run, "nvfp4", peers=(BF16,), compute="8bit"),
    ]


CASES = [*(case for name in DENOISERS for case in _cases(name, is_compiled=True)), *_cases("flux", is_compiled=False)]
