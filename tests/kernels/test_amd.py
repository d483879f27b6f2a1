"""AMD's machine code in our interpreter. `make test-amd` runs every covering variant and tile, on every Triton."""

import pytest
from amd_interpreter import planted, sweep
from amd_interpreter.assembly import UnknownInstruction, decode
from amd_interpreter.memory import StrayAccess

import narrowcast as nc
from narrowcast.kernels import runs
from narrowcast.kernels.contract.specs import COVERING
from narrowcast.kernels.table import TABLE
from narrowcast.kernels.triton_backend import TRITON
from narrowcast.targets import TARGETS


@pytest.fixture(scope="module")
def apart():
    with sweep.processes(1) as pool:
        yield lambda function, *args: pool.submit(function, *args).result()


@pytest.mark.parametrize(
    ("chip", "variant"),
    [
        ("gfx90a", "quantize_both(bf16, mxfp8)"),
        ("gfx942", "grouped_linear(fp8_e4m3:1x128, fp8_e4m3:128x128)"),
        ("gfx950", "linear(mxfp8, mxfp4)"),
        ("gfx1100", "linear(bf16, mxfp4)"),
        ("gfx1201", "attention(bf16, fp8_e4m3:row) for a token"),
    ],
)
def test_a_sample_of_the_kernels_is_right(chip, variant, apart):
    index = list(map(str, COVERING)).index(variant)
    assert list(apart(sweep.check_variant, chip, index, slice(1)).values()) == [None]


@pytest.mark.parametrize(
    ("chip", "format", "kernels"), [("gfx1100", "nvfp4", 3), ("gfx942", "fp8_e4m3:tensor", 2), ("gfx950", "mxfp4", 1)]
)
def test_every_code_and_scale(chip, format, kernels, apart):
    assert list(apart(sweep.check_codes, chip, format).values()) == [None] * kernels


def test_it_finds_the_wrong_instruction_for_mixed_fnuz(apart):
    faults = apart(planted.mixed_fnuz)
    assert faults["_bf8_fp8"] is None
    assert "is off by" in faults["_fp8_bf8"]


@pytest.mark.skipif(TRITON.version() != (3, 7), reason="only Triton 3.7 both picks this layout and reduces it wrongly")
def test_it_finds_a_reduction_over_scattered_lanes_and_so_does_the_proof(apart):
    found = [(is_right, code.reduces_scattered_lanes) for is_right, code in apart(planted.row_sums, "gfx942")]
    assert found == [(True, False), (False, True)]


def test_it_finds_a_load_past_a_tensor(apart):
    with pytest.raises(StrayAccess, match="load"):
        apart(planted.row_sums_past_the_end)


@pytest.mark.parametrize(
    "line",
    [
        "v_cubeid_f32 v0, v1, v2, v3",
        "v_add_f32_e64 v0, v1, v2 mul:2",
        "v_add_f32_e32 v0, src_shared_base, v2",
        "s_setreg_imm32_b32 hwreg(HW_REG_MODE, 0, 2), 3",
        "buffer_load_dword v0, v1, s[0:3], 0 idxen",
        "v_dual_mov_b32 v0, v1 :: v_dual_dot2acc_f32_f16 v1, v2, v3",
    ],
)
def test_what_it_does_not_know_is_an_error(line):
    with pytest.raises(UnknownInstruction):
        decode(line, "gfx942")


def test_every_record_names_an_entry_that_still_checks_itself():
    for (chip, _, version), names in runs.INTERPRETED.items():
        entries = [each for each in TABLE if each.backend is TRITON and each.serves(TARGETS[chip])]
        assert chip in sweep.CHIPS
        assert {(op, name) for op in names for name in names[op]} <= {(each.op, each.name) for each in entries}
        assert not any(runs.has_run(each, TARGETS[chip], version) for each in entries)


@pytest.mark.parametrize(
    ("chip", "triton", "evidence"),
    [("gfx942", "3.7", "interpreted"), ("gfx942", "3.9", "interpreted"), ("gfx1151", "3.7", "compiled")],
)
def test_supports_claims_only_what_was_executed(chip, triton, evidence):
    assert nc.supports("linear", "bf16", "nvfp4", target=chip, triton=triton).evidence == evidence
