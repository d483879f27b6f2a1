"""Architecture names as people write them, in build lists and in ranges, and the families that they form."""

import operator
import re
from dataclasses import replace

from narrowcast.errors import ArgumentError
from narrowcast.targets.chips import AMD_RELATIVES, GPU_TARGETS, NVIDIA_BASELINE, TARGETS, Target

# As torch.utils.cpp_extension expands them.
_FAMILIES = {
    "kepler+tesla": "3.7",
    "kepler": "3.5",
    "maxwell+tegra": "5.3",
    "maxwell": "5.0 5.2",
    "pascal": "6.0 6.1",
    "volta+tegra": "7.2",
    "volta": "7.0",
    "turing": "7.5",
    "ampere+tegra": "8.7",
    "ampere": "8.0 8.6",
    "ada": "8.9",
    "hopper": "9.0",
    "blackwell+tegra": "11.0",
    "blackwell": "10.0 10.3 12.0 12.1",
    "all": " ".join(GPU_TARGETS),
}
_NVIDIA = re.compile(r"(?:sm_?|compute_)?(\d{1,2})\.?(\d)[af]?(?:-real|-virtual)?")
_AMD = re.compile(r"(gfx(\d{1,2})([0-9a-f])([0-9a-f]))(?::[a-z]+[+-])*")
_COMPARISONS = {">=": operator.ge, "<=": operator.le, "==": operator.eq, ">": operator.gt, "<": operator.lt}


def parse_architectures(text: str) -> list[str]:
    """Names such as sm_90 and gfx942, listed targets or not, from TORCH_CUDA_ARCH_LIST and its like."""
    words = [word.removesuffix("+ptx") for word in re.split(r"""[\s;,"']+""", text.lower()) if word]
    return list(dict.fromkeys(_name(each) for word in words for each in _FAMILIES.get(word, word).split(" ")))


def _name(word: str) -> str:
    if word in TARGETS:
        return word
    if match := _AMD.fullmatch(word):
        return match[1]
    match = _NVIDIA.fullmatch(word)
    if match is None or int(match[1]) < 3:  # "12" is a version that lacks its ".0", not sm_12
        raise ArgumentError(
            f"{word!r} is not an architecture such as 9.0a, Hopper or gfx942; the targets are {', '.join(GPU_TARGETS)}"
        )
    return f"sm_{match[1]}{match[2]}"


def _generation(name: str) -> tuple[str, tuple[int, ...]]:
    """The vendor, and numbers that order its chips."""
    if match := _AMD.fullmatch(name):
        return "amd", (int(match[2]), int(match[3], 16), int(match[4], 16))
    if match := _NVIDIA.fullmatch(name):
        return "nvidia", (int(match[1]), int(match[2]))
    return name, ()


def listed_or_alike(name: str) -> Target:
    """An unlisted chip takes the features of the nearest in its family, whose names differ in the last digit only.

    One that is older than all its vendor's listed chips, or has no family, gets no features.
    """
    if name in TARGETS:
        return TARGETS[name]
    vendor, generation = _generation(name)
    older = [each for each in GPU_TARGETS if _generation(each)[0] == vendor and _generation(each)[1] < generation]
    # gfx90a's name is among those of Vega, such as gfx90c, which have no matrix instructions.
    family = [each for each in GPU_TARGETS if each[:-1] == name[:-1] != "gfx90"]
    if relative := AMD_RELATIVES.get(name) or AMD_RELATIVES.get(name[:-1]):
        alike = relative
    elif older and family:
        alike = TARGETS[older[-1] if older[-1] in family else family[0]]
    elif older and vendor == "nvidia":
        alike = NVIDIA_BASELINE
    else:
        return Target(name)
    return replace(alike, name=name, borrows_from=alike.name)


def matches(name: str, spec: str) -> bool:
    """Whether a chip is one that `spec` names ("sm_90", "Blackwell") or lies in its range (">=sm_89,<sm_120").

    A range never takes in another vendor's chips.
    """
    if not re.search("[<=>]", spec):
        return name in parse_architectures(spec)
    vendor, generation = _generation(name)
    results = []
    for term in spec.lower().split(","):
        match = re.fullmatch(r"\s*([<=>]=|[<>])\s*(\S+)\s*", term)
        if match is None:
            raise ArgumentError(f"{spec!r} is not a range such as '>=sm_89,<sm_120'")
        bound_vendor, bound = _generation(_name(match[2]))
        results.append(vendor == bound_vendor and _COMPARISONS[match[1]](generation, bound))
    return all(results)
