"""Generation and training as cases of the benchmark. Without a GPU most are tiny, and only show that they run."""

from collections.abc import Iterator
from dataclasses import replace

from narrowcast.bench import model, training
from narrowcast.bench.case import Case, Settings
from narrowcast.bench.cell import OURS, Cell


def measure_model(case: Case, settings: Settings) -> Iterator[Cell]:
    """The time of one step, with the batch as M; for some cases also that of a long prompt."""
    run = model.RUNS[case.name]
    if settings.device.type != "cuda" and not run.fits_a_cpu:
        run = run.tiny()
    shape = run.shape
    times_by_m, step_bytes = model.measure(run, case.format, settings.device)
    for m, times in times_by_m.items():
        cell = _cell(case, settings, case.format, times, m, shape["intermediate_size"], shape["hidden_size"])
        if step_bytes and m == run.batch:
            floor = settings.limits.floor(round(step_bytes), 0, settings.dtype, None)
            cell = replace(cell, limit=floor.limit, share_of_limit=floor.microseconds / cell.microseconds[OURS])
        yield cell


def measure_training(case: Case, settings: Settings) -> Iterator[Cell]:
    """The case's format is the recipe."""
    device, (tokens, hidden, intermediate) = settings.device, _mlp_sizes(settings)
    known = training.conversions(device)
    wanted = {name: each for name, each in known.items() if name.startswith((case.format, *case.peers))}
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    times = training.time_steps(training.mlp_steps(device, wanted, tokens, hidden, intermediate, backend), device)
    yield _cell(case, settings, case.format, times, tokens, intermediate, hidden)


def measure_input_gradient(case: Case, settings: Settings) -> Iterator[Cell]:
    device, (tokens, hidden, intermediate) = settings.device, _mlp_sizes(settings)
    for n, k in ((intermediate, hidden), (hidden, intermediate)):
        times = training.time_steps(training.input_gradient_steps(device, case.format, tokens, n, k), device)
        yield _cell(case, settings, case.format, times, tokens, n, k)


def _mlp_sizes(settings: Settings) -> tuple[int, int, int]:
    return (training.TOKENS, training.HIDDEN, training.INTERMEDIATE) if settings.device.type == "cuda" else (32, 64, 96)


def _cell(case: Case, settings: Settings, ours: str, milliseconds: dict[str, float], m: int, n: int, k: int) -> Cell:
    times = {OURS if name == ours else name: 1e3 * time for name, time in milliseconds.items()}
    peers = [name for name in case.peers if name in times] or [training.BF16]
    return case.cell(settings, n=n, k=k, m=m, microseconds=times, peers=peers)
