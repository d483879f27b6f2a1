"""The table's claims against the machine code, with no GPU."""

import dataclasses
import itertools
from unittest import mock

import pytest
from helpers import ALL_FORMATS

from narrowcast import stores
from narrowcast.kernels.contract.entry import Defect, MachineCode, Tile
from narrowcast.kernels.contract.specs import COVERING
from narrowcast.kernels.contract.specs.linear import LinearVariant
from narrowcast.kernels.reference.entries import REFERENCE
from narrowcast.kernels.table import TABLE
from narrowcast.kernels.triton_backend import TRITON, TRITON_VERSIONS, reading
from narrowcast.proof.main_loop import counted_jobs
from narrowcast.proof.prove import check, defect_of, proof_jobs, prove, sampled_jobs
from narrowcast.runtime import selection
from narrowcast.targets import GPU_TARGETS, TARGETS, having


@pytest.mark.proof
def test_a_sample_of_the_claims_holds():
    """`make prove` checks them all."""
    assert check(sampled_jobs()).failures == []


def test_the_sample_reaches_every_target_and_entry():
    jobs = [
        job for job in sampled_jobs({TRITON: TRITON_VERSIONS[-1]}) if not defect_of(job, {TRITON: TRITON_VERSIONS[-1]})
    ]
    assert {job.entry for job in jobs} == {entry for entry in TABLE if entry.tiles}
    for op in ("linear", "quantize"):
        assert {job.target.name for job in jobs if job.entry.op == op} >= set(GPU_TARGETS)


def as_fitted(entry, tile, target):
    """A matmul's step may be shorter on a chip with little shared memory, and not every chip recurs in chunks."""
    if entry.op == "recurrence":
        return entry.fit_tile(tile, next(each for each in COVERING if each.op == entry.op), target)
    return entry.fit_tile(tile, LinearVariant("linear", ("bf16", "mxfp8")), target) if entry.op == "linear" else tile


def test_the_proof_reaches_every_entry_tile_and_defect():
    reached, blamed = set(), set()
    for name, variant, triton in itertools.product(TARGETS, COVERING, TRITON_VERSIONS):
        for job in proof_jobs(variant, TARGETS[name], {TRITON: triton}):
            defect = defect_of(job, {TRITON: triton})
            blamed.add((job.entry, defect)) if defect else reached.add((job.entry, name, job.tile[:3]))
    listed = {
        (entry, name, as_fitted(entry, tile, TARGETS[name])[:3])
        for entry in TABLE
        for name in TARGETS
        for tile in entry.tiles
        # A CPU can run the lesser instruction sets too, but is given its own.
        if entry.serves(TARGETS[name]) and (name in GPU_TARGETS or name == entry.name)
    }
    assert {each for each in listed if each[0].op == "linear"} <= reached
    # The casts' entries share their tiles, and differ only in the instruction that converts.
    assert {(entry, name) for entry, name, _ in listed} <= {(entry, name) for entry, name, _ in reached}
    assert {(name, tile) for _, name, tile in listed} <= {(name, tile) for _, name, tile in reached}
    assert blamed == {(entry, defect) for entry in TABLE for defect in entry.defects}
    elements = {name.partition(":")[0] for variant in COVERING for name in variant.formats}
    assert elements >= {name.partition(":")[0] for name in ALL_FORMATS}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({}, None),
        ({"reduces_scattered_lanes": True}, "lanes that are not adjacent"),
        ({"releases_early": True}, "with no barrier"),
        ({"spilled_registers": 2}, "spills 2 registers"),
        ({"loop_instructions": 5 * 64}, "5.00 vector instructions a weight"),
        ({"loop_instructions": 0}, "0.00 vector instructions a weight"),
    ],
)
def test_what_is_read_from_a_kernel_can_fail_it(change, message):
    job, code = counted_jobs()[0], MachineCode(loop_instructions=2 * 64)._replace(**change)
    with mock.patch("narrowcast.proof.prove.compile_jobs", return_value={job: code}):
        failures = check([job]).failures
    assert [message in failure for failure in failures] == [True] * bool(message)


@pytest.mark.parametrize(
    ("lines", "is_early"),
    [
        (["wgmma.wait_group.sync.aligned 0;", "bar.sync 0, 256;", "add.s32 %r1, %r2, 8;"], False),
        (["bar.sync 0, 256;", "wgmma.wait_group.sync.aligned 0;"], True),
        (["wgmma.wait_group.sync.aligned 0;", "bar.sync 0, 256;", "ld.shared.b32 %r3, [%r4];"], True),
        (["wgmma.wait_group.sync.aligned 0;", "@%p2 bra $L__BB0_9;", "bar.sync 0, 256;", "$L__BB0_9:"], True),
    ],
)
def test_a_release_must_follow_a_barrier_that_every_warp_passes(lines, is_early):
    assert reading.releases_early("\n".join([*lines, "@%p1 mbarrier.arrive.shared::cta.b64 _, [%r1];"])) == is_early


def test_the_main_loop_is_all_that_lies_on_its_cycles():
    assembly = """
    v_mov_b32 v0, 0
    s_branch .LBB0_2
.LBB0_1:
    v_wmma_f32_16x16x16_bf16 v[0:7], v[8:15], v[16:23], v[0:7]
    v_dual_mov_b32 v0, v1 :: v_dual_mov_b32 v1, v2
    s_cbranch_scc1 .LBB0_3
.LBB0_2:
    v_perm_b32 v0, v1, v2, v3
    s_cbranch_vccz .LBB0_1
; %bb.4:
    v_and_b32 v0, v1, v2
    s_branch .LBB0_1
.LBB0_3:
    v_add_f32 v0, v1, v2
    s_cbranch_scc1 .LBB0_3
; %bb.5:
    s_endpgm
"""
    assert reading.loop_instructions(assembly) == 4


@pytest.mark.parametrize(
    ("axis", "layout", "is_scattered"),
    [
        (2, "#linear", True),
        (1, "#linear", False),
        (1, "#ttg.slice<{dim = 0, parent = #linear}>", True),
        (1, "#ttg.slice<{dim = 2, parent = #linear}>", False),
        (2, "#blocked", False),
    ],
)
def test_scattered_lanes_are_found_along_the_reduced_axis(axis, layout, is_scattered):
    lanes = "[[0, 0, 1], [0, 1, 0], [0, 2, 0], [0, 0, 2], [1, 0, 0]]"
    text = f"""#linear = #ttg.linear<{{register = [], lane = {lanes}, warp = [], block = []}}>
    %1 = "tt.reduce"(%0) <{{axis = {axis} : i32}}> ({{
    }}) : (tensor<2x4x4xf32, {layout}>) -> tensor<2x4xf32>"""
    assert reading.reduces_scattered_lanes(text) == is_scattered


FP8 = ("fp8_e4m3:tensor", "fp8_e5m2:tensor")
SMALL = (Tile(16, 64, 128, 4, 3),)


@pytest.mark.parametrize(
    ("source", "target", "formats", "change", "message"),
    [
        ("sm_90", "sm_90", FP8, {"tiles": (Tile(16, 32, 128, 4, 3),)}, "listed as native, but has no wgmma"),
        ("sm_90", "sm_90", FP8, {"instruction": None}, "listed as emulated, but has wgmma"),
        ("sm_89", "sm_86", FP8, {}, "does not compile"),
        ("sm_100", "sm_90", ("mxfp8", "mxfp8"), {"tiles": SMALL}, "listed as native, but has no tcgen05"),
        ("sm_89", "sm_89", FP8, {"tiles": (Tile(128, 128, 128, 8, 6),)}, "the chip has 99 KiB"),
        ("sm_89", "sm_89", FP8, {"defects": (Defect("sm_89", None, "fails to compile it"),)}, "it builds it natively"),
    ],
)
def test_a_planted_wrong_entry_fails_it(source, target, formats, change, message, monkeypatch, fresh_stores):
    honest = next(
        each for each in selection.entries_for("linear", formats, TARGETS[source]) if each.module == "portable.linear"
    )
    planted = dataclasses.replace(honest, **{"chips": having(), "tiles": SMALL, **change})
    monkeypatch.setattr(selection, "TABLE", (planted, *REFERENCE))
    stores.reset()  # the honest entry was looked up, and is remembered
    (failure,) = prove([target], [LinearVariant("linear", formats)]).failures
    assert message in failure
