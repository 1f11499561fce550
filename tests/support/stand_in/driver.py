"""The functions of the driver's API that tgd uses, with the rules that NVIDIA's reference gives for them.

Work on a stream is put off until something waits for it, so a missing wait shows as stale data. An allocation ends at
a page that cannot be touched, and stays so once it is freed. What the reference leaves undefined fails an assertion.
"""

import ctypes
import enum
import itertools
import math
import mmap
import os
import threading
import time
from collections import deque
from ctypes import c_char_p, c_int, c_uint
from types import SimpleNamespace

from support.stand_in import kernels

MEMORY = 2 << 30
ATTRIBUTES = {1: 1024, 2: 1024, 3: 1024, 4: 64, 8: 48 << 10, 16: 2, 75: 8, 76: 0}  # by CUdevice_attribute
MAX_GRID = (2**31 - 1, 65535, 65535)
CARDS = []
_objects, _numbers, _thread, _pinned = {}, itertools.count(0x1000, 16), threading.local(), {}
CAPTURING = []  # streams
_libc = ctypes.CDLL(None)


class Status(enum.IntEnum):
    INVALID_VALUE, OUT_OF_MEMORY, NOT_INITIALIZED, NO_DEVICE, INVALID_DEVICE = 1, 2, 3, 100, 101
    INVALID_CONTEXT, INVALID_HANDLE, NOT_FOUND, NOT_READY = 201, 400, 500, 600
    ILLEGAL_ADDRESS, PEER_ACCESS_ALREADY_ENABLED, MISALIGNED_ADDRESS, LAUNCH_FAILED = 700, 704, 716, 719
    PEER_ACCESS_NOT_ENABLED = 705
    ILLEGAL_STATE, CAPTURE_UNSUPPORTED, CAPTURE_INVALIDATED, CAPTURE_WRONG_THREAD = 401, 900, 901, 908


class Refusal(Exception):
    pass


def require(condition, status=Status.INVALID_VALUE):
    if not condition:
        raise Refusal(status)


def count(name):
    """A test can follow the calls in a file."""
    if path := os.environ.get("STAND_IN_CALLS"):
        with open(path, "a") as file:
            print(name, file=file)


def _put(address, value, kind=ctypes.c_ulong):
    kind.from_address(address).value = value


def _stack():
    return _thread.__dict__.setdefault("contexts", [])


def current_context():
    """The current one. After a fault, every call in it gives that fault."""
    require(_stack(), Status.INVALID_CONTEXT)
    require(not _stack()[-1].fault, _stack()[-1].fault)
    return _stack()[-1]


def new(out, kind, **fields):
    _objects[number := next(_numbers)] = made = SimpleNamespace(kind=kind, context=current_context(), **fields)
    _put(out, number)
    return made


def find(handle, kind):
    found = _objects.get(handle)
    require(found and found.kind == kind and found.context is current_context(), Status.INVALID_HANDLE)
    return found


def _card(ordinal):
    require(0 <= ordinal < len(CARDS), Status.INVALID_DEVICE)
    return CARDS[ordinal]


def is_within(regions, address, size):
    return any(start <= address and address + size <= start + length for start, length in regions.items())


def enqueue(handle, *work):
    stream = find(handle, "stream")
    require(not (stream.capture and stream.capture.is_invalid), Status.CAPTURE_INVALIDATED)
    (stream.capture.work if stream.capture else stream.work).extend(work)


def _invalidate(streams):
    for stream in streams:
        stream.capture.is_invalid = True
    require(not streams, Status.CAPTURE_UNSUPPORTED)


def forbid_during_capture():
    """For a call that may wait for the card. A global capture forbids it to all threads, and a local one to its own."""
    own = threading.get_ident()
    _invalidate([s for s in CAPTURING if s.capture.mode == 0 or (s.capture.mode, s.capture.thread) == (1, own)])


def _drain(stream, until=lambda: False):
    _invalidate([stream] if stream.capture else [])
    forbid_during_capture()
    while stream.work and not stream.context.fault and not until():
        stream.work.popleft()()
    current_context()


# Cards and contexts.


def cuInit(flags: c_uint):
    require(flags == 0)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")
    for number in () if CARDS else itertools.takewhile({"0", "1"}.__contains__, visible):
        CARDS.append(card := SimpleNamespace(kind="context", number=number, fault=0, memory={}, maps={}, peers=set()))
        card.handle = next(_numbers)
        _objects[card.handle] = card
    require(CARDS, Status.NO_DEVICE)


def cuDriverGetVersion(out):
    _put(out, 13000, c_int)


def cuDeviceGetCount(out):
    _put(out, len(CARDS), c_int)


def cuDeviceGet(out, ordinal: c_int):
    _put(out, _card(ordinal) and ordinal, c_int)


def cuDeviceGetName(out, length: c_int, card: c_int):
    ctypes.memmove(out, name := f"Stand-in {_card(card).number}\0".encode(), min(len(name), length))


def cuDeviceTotalMem(out, card: c_int):
    _put(out, _card(card) and MEMORY)


def cuDeviceGetAttribute(out, attribute: c_int, card: c_int):
    _put(out, _card(card) and ATTRIBUTES[attribute], c_int)


def cuDeviceCanAccessPeer(out, card: c_int, other: c_int):
    _put(out, _card(card) is not _card(other), c_int)


def cuDevicePrimaryCtxRetain(out, card: c_int):
    _put(out, _card(card).handle)


def _context_of(handle):
    require(any(card.handle == handle for card in CARDS), Status.INVALID_CONTEXT)
    return _objects[handle]


def cuCtxSetCurrent(handle):
    _stack()[-1:] = [_context_of(handle)]


def cuCtxPushCurrent(handle):
    _stack().append(_context_of(handle))


def cuCtxPopCurrent(out):
    require(_stack(), Status.INVALID_CONTEXT)
    _put(out, _stack().pop().handle)


def cuCtxEnablePeerAccess(handle, flags: c_uint):
    require(flags == 0 and _context_of(handle) is not current_context())
    require(handle not in current_context().peers, Status.PEER_ACCESS_ALREADY_ENABLED)
    current_context().peers.add(handle)


def cuCtxDisablePeerAccess(handle):
    require(handle in current_context().peers, Status.PEER_ACCESS_NOT_ENABLED)
    current_context().peers.remove(handle)


# Memory.


def cuMemAlloc(out, size):
    context = current_context()
    forbid_during_capture()
    require(size)
    require(sum(context.memory.values()) + size <= MEMORY, Status.OUT_OF_MEMORY)
    pages = mmap.mmap(-1, (usable := size + -size % mmap.PAGESIZE) + mmap.PAGESIZE, mmap.MAP_PRIVATE)
    start = ctypes.addressof(ctypes.c_char.from_buffer(pages))
    ctypes.memset(start, 0xFF, min(usable, 1 << 20))
    _libc.mprotect(ctypes.c_ulong(start + usable), ctypes.c_ulong(mmap.PAGESIZE), 0)
    address = (start + usable - size) // 256 * 256
    context.memory[address], context.maps[address] = size, (pages, start)
    _put(out, address)


def cuMemFree(address):
    forbid_during_capture()
    require(current_context().memory.pop(address, None))
    pages, start = current_context().maps[address]
    pages.madvise(mmap.MADV_DONTNEED)
    _libc.mprotect(ctypes.c_ulong(start), ctypes.c_ulong(len(pages)), 0)


def cuMemHostAlloc(out, size, flags: c_uint):
    memory = ctypes.create_string_buffer(size)
    current_context().maps[address := ctypes.addressof(memory)] = memory
    _pinned[address] = size
    _put(out, address)


def cuMemFreeHost(address):
    require(_pinned.pop(address, None))


def _copy(stream, target, target_regions, source, source_regions, size):
    def is_valid():
        return is_within(target_regions, target, size) and is_within(source_regions, source, size)

    def run():
        assert is_valid(), "memory was freed under a copy"
        ctypes.memmove(target, source, size)

    require(is_valid())  # the real driver takes pageable memory too, and then does not overlap
    enqueue(stream, run)


def cuMemcpyHtoDAsync(target, source, size, stream):
    _copy(stream, target, current_context().memory, source, _pinned, size)


def cuMemcpyDtoHAsync(target, source, size, stream):
    _copy(stream, target, _pinned, source, current_context().memory, size)


def cuMemcpyPeerAsync(target, target_context, source, source_context, size, stream):
    if source_context in _context_of(target_context).peers and os.environ.get("STAND_IN_REFUSES") == "peers":
        return  # as on a host whose IOMMU drops what one card writes to another
    _copy(stream, target, _context_of(target_context).memory, source, _context_of(source_context).memory, size)


# Streams and events.


def cuStreamCreate(out, flags: c_uint):
    require(flags in (0, 1))
    new(out, "stream", work=deque(), capture=None)


def cuStreamSynchronize(stream):
    _drain(find(stream, "stream"))


def cuEventCreate(out, flags: c_uint):
    require(flags < 8)
    new(out, "event", is_timed=not flags & 2, stream=None, time=None, was_asked=False)


def cuEventRecord(handle, stream):
    event = find(handle, "event")
    event.stream, event.time = find(stream, "stream"), None
    assert not event.stream.capture, "an event in a capture cannot be waited for"
    event.stream.work.append(lambda: setattr(event, "time", time.monotonic_ns()))


def cuEventSynchronize(handle):
    if (event := find(handle, "event")).stream:
        _drain(event.stream, lambda: event.time)


def cuEventQuery(handle):
    """It is never ready when it is first asked, unless something has waited for it."""
    event = find(handle, "event")
    is_ready, event.was_asked = event.time or event.was_asked, True
    require(is_ready, Status.NOT_READY)
    cuEventSynchronize(handle)


def cuEventElapsedTime(out, first, second):
    start, end = events = [find(handle, "event") for handle in (first, second)]
    require(all(event.is_timed and event.stream for event in events), Status.INVALID_HANDLE)
    require(start.time and end.time, Status.NOT_READY)
    _put(out, (end.time - start.time) / 1e6, ctypes.c_float)


def destroy(kind, handle):
    find(handle, kind).is_gone = True
    del _objects[handle]


def cuEventDestroy(handle):
    destroy("event", handle)


# Kernels.


def cuModuleLoadData(out, image):
    new(out, "module", kernels=kernels.Kernels(kernels.source_file(image)), is_gone=False)


def cuModuleUnload(handle):
    destroy("module", handle)


def cuModuleGetFunction(out, handle, name: c_char_p):
    module = find(handle, "module")
    new(out, "function", module=module, name=name.decode())


def kernel(handle, grid, block, shared, parameters, extra):
    """What runs the kernel. The arguments are copied now."""
    function = find(handle, "function")
    module, context = function.module, function.context
    require(not module.is_gone, Status.INVALID_HANDLE)
    require(all(0 < size <= limit for size, limit in zip(grid, MAX_GRID)))
    require(all(0 < size <= ATTRIBUTES[2 + axis] for axis, size in enumerate(block)))
    require(math.prod(block) <= module.kernels.bounds.get(function.name, ATTRIBUTES[1]))
    sizes = module.kernels.sizes(function.name)
    require(not shared and not extra and (parameters or not sizes))
    pointers = (ctypes.c_ulong * len(sizes)).from_address(parameters) if sizes else ()
    arguments = [ctypes.string_at(pointer, size) for pointer, size in zip(pointers, sizes)]

    def run():
        assert not module.is_gone, "a module was unloaded under its kernel"
        faults = {0: 0, -1: Status.LAUNCH_FAILED, 4: Status.MISALIGNED_ADDRESS, 5: Status.MISALIGNED_ADDRESS}
        context.fault = faults.get(module.kernels.run(function.name, arguments, grid, block), Status.ILLEGAL_ADDRESS)

    return run


def cuLaunchKernel(
    function,
    x: c_uint,
    y: c_uint,
    z: c_uint,
    i: c_uint,
    j: c_uint,
    k: c_uint,
    shared: c_uint,
    stream,
    parameters,
    extra,
):
    enqueue(stream, kernel(function, (x, y, z), (i, j, k), shared, parameters, extra))
