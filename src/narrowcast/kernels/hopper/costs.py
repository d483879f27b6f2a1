"""The Hopper matmul's cost model, fitted on an H100 to 237 combinations of method, shape and M."""

from narrowcast.kernels.common.tiled.schedule import Costs
from narrowcast.kernels.hopper.methods import FRAGMENTS_8, FRAGMENTS_16, SHARED, WIDENED

_STEPS: dict[str, dict[tuple[int, int], tuple[float, ...]]] = {
    FRAGMENTS_16: {
        (8, 128): (0.315, 0.55),
        (16, 128): (0.33, 0.57),
        (32, 128): (0.42, 0.66),
        (64, 64): (0.3, 0.49),
        (64, 128): (0.48, 0.845),
        (128, 128): (0.645,),
        (256, 128): (1.185,),
    },
    FRAGMENTS_8: {
        (16, 64): (0.177, 0.256),
        (16, 128): (0.26, 0.41),
        (32, 128): (0.278, 0.47),
        (64, 64): (0.27, 0.345),
        (64, 128): (0.38, 0.625),
        (80, 128): (0.42, 0.72),
        (128, 128): (0.45,),
        (256, 128): (0.725,),
    },
    WIDENED: {
        (16, 64): (0.3, 0.485),
        (16, 128): (0.585, 1.13),
        (64, 64): (0.435, 0.625),
        (64, 128): (0.615,),
        (128, 128): (0.81,),
        (256, 128): (1.25,),
    },
    SHARED: {
        (16, 64): (0.14, 0.237),
        (16, 128): (0.34, 0.5),
        (64, 64): (0.23, 0.45),
        (64, 128): (0.337, 0.65),
        (128, 128): (0.365,),
        (256, 128): (0.68,),
    },
}
COSTS = {
    method: Costs(
        steps,
        bits_read=25e6,
        store=6.3e-5,
        publish=1.85,
        publish_value=1.8e-4,
        add_value=6.2e-5,
        uneven_slowdown=1.055,
        crowded_slowdown=1.16,
    )
    for method, steps in _STEPS.items()
}
