"""Launch a compiled Triton kernel straight through the CUDA driver, changing only its addresses each time."""

import ctypes
import functools
import struct
import sys
from collections.abc import Iterator, Sequence
from ctypes import byref, c_size_t, c_uint, c_uint32, c_uint64, c_void_p
from typing import NamedTuple, Protocol, TypedDict

from torch import Tensor

from narrowcast.kernels.contract.launch import Binary, Launch, Metadata
from narrowcast.kernels.contract.observation import Launcher

_SCALARS = {"i1": "b", "u1": "B", "i32": "i", "u32": "I", "i64": "q", "u64": "Q", "fp32": "f"}
_MAP_BYTES, _MAP_ALIGNMENT, _MAPS_KEPT = 128, 128, 1024
# From cuda.h.
_UNSIGNED_TYPE_OF_SIZE = {1: 0, 2: 1, 4: 2}
_L2_PROMOTION_128B = 2
_COOPERATIVE, _CLUSTER_DIMENSION, _CLUSTER_SCHEDULING_POLICY, _PROGRAMMATIC_STREAM_SERIALIZATION = 2, 4, 5, 6
_SPREAD = 1
_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8

_last_launched: list[object] = [None]  # in any thread and stream: only speed may depend on it


class _Attribute(ctypes.Structure):
    _fields_ = (("id", c_uint64), ("value", c_uint32 * 16))


class _Config(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("attribute_count", c_uint),
    )


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


@functools.cache
def _driver_version() -> int:
    version = ctypes.c_int()
    _check(_driver().cuDriverGetVersion(byref(version)))
    return version.value


def _check(result: int) -> None:
    if result:
        text = ctypes.c_char_p()
        _driver().cuGetErrorString(result, byref(text))
        raise RuntimeError(f"CUDA driver error {result}: {(text.value or b'').decode()}")


class _Descriptor(Protocol):
    """Triton's, of a tensor that TMA loads."""

    shape: Sequence[int]
    strides: Sequence[int]


class _Lowered(TypedDict):
    """What the compiler has decided about it."""

    elem_size: int
    block_size: list[int]
    swizzle: int


class _TensorMaps(dict[int, int]):
    """For the address of a tensor, the address of a TMA descriptor of it."""

    def __init__(self, descriptor: _Descriptor, lowered: _Lowered) -> None:
        rank, size = len(descriptor.shape), lowered["elem_size"]
        self.kept: list[ctypes.Array[ctypes.c_char]] = []
        self.kind = (_UNSIGNED_TYPE_OF_SIZE[size], rank)
        self.layout = (  # innermost dimension first
            (c_uint64 * rank)(*descriptor.shape[::-1]),
            (c_uint64 * rank)(*(stride * size for stride in descriptor.strides[-2::-1])),
            (c_uint32 * rank)(*lowered["block_size"][::-1]),
            (c_uint32 * rank)(*[1] * rank),
            *(0, lowered["swizzle"], _L2_PROMOTION_128B, 0),
        )
        last = sum((length - 1) * stride for length, stride in zip(descriptor.shape, descriptor.strides, strict=True))
        self.is_small = last * size + 1 < 128 << 10

    def __missing__(self, address: int) -> int:
        if len(self) == _MAPS_KEPT:  # the driver has copied those that it was given
            self.clear()
            self.kept.clear()
        self.kept.append(ctypes.create_string_buffer(_MAP_BYTES + _MAP_ALIGNMENT))
        start = -(-ctypes.addressof(self.kept[-1]) // _MAP_ALIGNMENT) * _MAP_ALIGNMENT
        _check(_driver().cuTensorMapEncodeTiled(c_void_p(start), *self.kind, c_void_p(address), *self.layout))
        if self.is_small and _driver_version() <= 13010:  # those set this bit wrongly, as CUTLASS and Triton note
            c_uint64.from_address(start + 8).value &= ~(1 << 21)
        self[address] = start
        return start


class _Parameter(NamedTuple):
    size: int
    value: bytes = b""
    tensor: Tensor | None = None
    maps: _TensorMaps | None = None


def _parameters(launch: Launch, binary: Binary) -> Iterator[_Parameter]:
    """As Triton's own launcher lays them out."""
    from narrowcast.compat.triton_internals import typed_arguments

    values = dict(zip(launch.kernel.arg_names, launch.args, strict=False), **launch.options)
    lowered = iter(getattr(binary.metadata, "tensordesc_meta", None) or ())
    for kind, value in typed_arguments(binary, values):
        if isinstance(value, Tensor):
            yield _Parameter(8, tensor=value)
        elif kind.startswith("tensordesc"):
            yield _Parameter(_MAP_BYTES, tensor=value.base, maps=_TensorMaps(value, next(lowered)))
            yield from (_Parameter(4, struct.pack("i", size)) for size in value.shape)
            yield from (_Parameter(8, struct.pack("q", stride)) for stride in value.strides)
        elif kind in _SCALARS:
            yield _Parameter(struct.calcsize(_SCALARS[kind]), struct.pack(_SCALARS[kind], value))
    yield from [_Parameter(8)] * 2  # scratch memory, which our kernels do not ask Triton for


def _sizes_in_binary(function: c_void_p) -> list[int]:
    sizes: list[int] = []
    offset, size = c_size_t(), c_size_t()
    describe = getattr(_driver(), "cuFuncGetParamInfo", None)  # from CUDA 12.4
    while describe and not describe(function, c_size_t(len(sizes)), byref(offset), byref(size)):
        sizes.append(size.value)
    return sizes


def _config(blocks: int, metadata: Metadata) -> _Config:
    """As Triton's own launcher fills it. With num_ctas, each of the kernel's blocks is a cluster of that many."""
    asked = [
        (metadata.launch_pdl, _Attribute(_PROGRAMMATIC_STREAM_SERIALIZATION, (1,))),
        (metadata.launch_cooperative_grid, _Attribute(_COOPERATIVE, (1,))),
        (metadata.num_ctas > 1, _Attribute(_CLUSTER_DIMENSION, (metadata.num_ctas, 1, 1))),
        (metadata.num_ctas > 1, _Attribute(_CLUSTER_SCHEDULING_POLICY, (_SPREAD,))),
    ]
    attributes = [attribute for is_asked, attribute in asked if is_asked]
    grid, block = (blocks * metadata.num_ctas, 1, 1), (32 * metadata.num_warps, 1, 1)
    return _Config(grid, block, metadata.shared, None, (_Attribute * len(asked))(*attributes), len(attributes))


def launcher(launch: Launch, binary: Binary, index_of: dict[int, int]) -> Launcher | None:
    """A function of a list of addresses and a stream, for one thread's use.

    `index_of` says where in that list the address of each of this launch's tensors will stand.
    None if a tensor is not in it, or if the binary does not take the parameters that we expect.
    """
    function, parameters, metadata = c_void_p(binary.function), list(_parameters(launch, binary)), binary.metadata
    tensors = [(at, each.tensor.data_ptr(), each.maps) for at, each in enumerate(parameters) if each.tensor is not None]
    if any(address not in index_of for _, address, _ in tensors) or metadata.global_scratch_size:
        return None
    if [each.size for each in parameters] != _sizes_in_binary(function):
        return None
    cells = (c_uint64 * len(parameters))(*(int.from_bytes(each.value, "little") for each in parameters))
    table = (c_uint64 * len(parameters))(*range(ctypes.addressof(cells), ctypes.addressof(cells) + 8 * len(cells), 8))
    pointers = [(at, index_of[address]) for at, address, maps in tensors if maps is None]
    described = [(at, index_of[address], maps) for at, address, maps in tensors if maps is not None]
    config = _config(launch.blocks, metadata)
    config_pointer, launch_kernel = byref(config), _driver().cuLaunchKernelEx
    least = launch.least_shared_bytes or (lambda follows_itself: 0)
    shared_bytes = [max(metadata.shared, least(follows_itself)) for follows_itself in (False, True)]
    if asks_for_more := max(shared_bytes) > metadata.shared:
        _check(_driver().cuFuncSetAttribute(function, _MAX_DYNAMIC_SHARED_SIZE_BYTES, max(shared_bytes)))

    def run(addresses: Sequence[int], stream: int) -> None:
        for at, index in pointers:
            cells[at] = addresses[index]
        for at, index, maps in described:
            table[at] = maps[addresses[index]]
        config.stream = stream
        if asks_for_more:
            config.shared_bytes = shared_bytes[_last_launched[0] is config]
        _last_launched[0] = config
        _check(launch_kernel(config_pointer, function, table, None))

    return run
