"""The layer methods under CUDA graphs, as vLLM runs them: it captures each batch size once, into one memory pool."""

import pytest
import torch
from helpers import assert_close, exact_linear, needs_gpu, randn, relative_error
from vllm_helpers import (
    HIDDEN,
    Experts,
    Linear,
    adapters,
    exact_adapted,
    exact_experts,
    expert_matrices,
    matrices,
    routing,
    with_inputs,
)

import narrowcast as nc
from narrowcast.checkpoints.contents import Recipe

pytestmark = needs_gpu
QKV, SIZES = [256, 128, 128], [64, 8, 1]
CASES = [("nvfp4", False), ("nvfp4", True), ("mxfp4", False), ("fp8_e4m3:128x128", False)]


def captured(layer, is_compiled, inputs_of):
    """A function for each size, that replays its graph on new inputs."""
    run = torch.compile(layer, fullgraph=True, dynamic=True) if is_compiled else layer
    pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def capture(size):
        static, graph = [each.cuda() for each in inputs_of(size, 0)], torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            run(*static)  # vLLM warms each size up once
            with torch.cuda.graph(graph, pool, stream):
                output = run(*static)

        def replay(inputs):
            for target, values in zip(static, inputs, strict=True):
                target.copy_(values)
            graph.replay()
            return output.cpu()

        return replay

    return {size: capture(size) for size in SIZES}


def tokens(size, seed):
    return [randn(size, HIDDEN, seed=seed)]


def routed_tokens(size, seed):
    return [*tokens(size, seed), *routing(size, seed=seed)]


@pytest.mark.parametrize(("format", "is_compiled"), CASES)
def test_linear_replays_and_sees_a_reload(format, is_compiled, fresh_dynamo):
    layer = Linear(QKV, HIDDEN, device="cuda").load(matrices(format, QKV))
    with torch.inference_mode():
        graphs = captured(layer, is_compiled, tokens)
    for seed in range(2):
        weights = matrices(format, QKV, seed=seed)
        layer.load(weights)
        for size, replay in graphs.items():
            (x,) = tokens(size, seed + 1)
            with torch.inference_mode():
                assert_close(replay([x]), torch.cat([exact_linear(x, weight) for weight in weights], -1))


def test_a_reload_changes_the_static_scale_of_the_input():
    format = "fp8_e4m3:tensor"

    def weights(scale):
        return with_inputs(matrices(format, QKV), [Recipe(format, torch.tensor(scale))] * 3)

    layer, (x,) = Linear(QKV, HIDDEN, device="cuda", activations="checkpoint").load(weights(0.01)), tokens(8, 1)
    replay = captured(layer, False, tokens)[8]
    for scale in (0.01, 0.002):
        layer.load(weights(scale))
        rounded = nc.quantize(x, format, scale=scale)
        assert_close(replay([x]), torch.cat([exact_linear(rounded, weight) for weight in weights(scale)], -1))


@pytest.mark.parametrize(("format", "is_compiled"), CASES)
def test_experts_replay_with_other_routes_and_see_a_reload(format, is_compiled, fresh_dynamo):
    layers = [Experts(own=own, device="cuda").load(expert_matrices(format)) for own in ([0, 3], [1, 2])]
    with torch.inference_mode():
        graphs = captured(lambda *inputs: sum(layer(*inputs).float() for layer in layers), is_compiled, routed_tokens)
    for seed in range(2):
        experts = expert_matrices(format, seed)
        for layer in layers:
            layer.load(experts)
        for size, replay in graphs.items():
            inputs = routed_tokens(size, seed + 1)
            with torch.inference_mode():
                assert relative_error(replay(inputs), exact_experts(*inputs, experts)) < 3 * 3e-3  # three roundings


def test_experts_replay_with_other_adapters():
    experts, of_tokens = expert_matrices("nvfp4"), 1 - torch.arange(max(SIZES)) % 3
    layer = Experts(device="cuda").load(experts)
    layer.quant_method.adapters = adapters(torch.full_like(of_tokens, -1), device="cuda")
    graphs = captured(layer, False, routed_tokens)
    layer.quant_method.adapters.of_tokens.copy_(of_tokens)
    for size, replay in graphs.items():
        inputs = routed_tokens(size, 1)
        assert relative_error(replay(inputs), exact_adapted(*inputs, experts, adapters(of_tokens))) < 3 * 3e-3
