import pytest

# pytester unloads what a test imports, and neither torch nor Triton can be loaded twice.
import triton  # noqa: F401

import narrowcast.ops.supports  # noqa: F401

SUITE = """
import pytest

@pytest.mark.narrowcast_requires("linear", "nvfp4", "nvfp4")
def test_native(): pass

@pytest.mark.narrowcast_requires("linear", "nvfp4", "nvfp4", level="emulated")
def test_any_tuned_kernel(): pass

@pytest.mark.narrowcast_arch(">=sm_89,<sm_100", "gfx942")
def test_range(): pass
"""


@pytest.fixture
def run_suite(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")

    def run(source, *options):
        pytester.makepyfile(source)
        return pytester.runpytest_inprocess("-p", "pytest_narrowcast", "--strict-markers", "-rs", *options)

    return run


@pytest.mark.parametrize(
    ("target", "passed"), [("meta", 0), ("avx2", 1), ("sm_80", 1), ("sm_90", 2), ("sm_100", 2), ("gfx942", 2)]
)
def test_markers_skip_with_the_gates_reason(run_suite, target, passed):
    result = run_suite(SUITE, "--narrowcast-target", target)
    result.assert_outcomes(passed=passed, skipped=3 - passed)
    if target == "sm_90":
        result.stdout.fnmatch_lines(["*needs native linear*sm_90 has no matrix instruction for nvfp4 x nvfp4*"])


def test_strict_turns_skips_into_failures(run_suite):
    result = run_suite(SUITE, "--narrowcast-target", "sm_80", "--narrowcast-strict")
    result.assert_outcomes(passed=1, failed=2)
    result.stdout.fnmatch_lines(["*needs >=sm_89,<sm_100 or gfx942, not sm_80*"])


@pytest.mark.parametrize("arguments", ['"linear", "nvpf4"', '"linear", "nvfp4", level="fast"'])
def test_a_typo_is_an_error_and_not_a_skip(run_suite, arguments):
    run_suite(f"import pytest\n@pytest.mark.narrowcast_requires({arguments})\ndef test(): pass").assert_outcomes(
        errors=1
    )
