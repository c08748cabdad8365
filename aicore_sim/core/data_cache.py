"""The slow paths of a core's data cache. Kernels handle hits themselves.

The chip writes back whole lines. We write back only the bytes that were stored, so that blocks
which share a line cannot erase each other's values by an accident of timing.
"""

from aicore_sim.abi import CACHE_HASH, CACHE_SLOT_BITS, CACHE_SLOTS, CoreContext, DataCache
from runtime.native.functions import export, native
from runtime.native.pointers import address_of, bytes_at
from runtime.native.system import memcpy
from runtime.records import CACHE_LINE


@export
def core_cache_fill(core: CoreContext, address: int) -> None:
    cache = core.cache
    line = address // CACHE_LINE
    slot = (line * CACHE_HASH >> 64 - CACHE_SLOT_BITS) % CACHE_SLOTS
    if cache.tags[slot]:
        _write_back(cache, slot)
    else:
        cache.used_slots[cache.used_count] = slot
        cache.used_count += 1
    cache.tags[slot] = line
    memcpy(address_of(cache.data) + slot * CACHE_LINE, line * CACHE_LINE, CACHE_LINE)


@export
def core_cache_write_back(core: CoreContext) -> None:
    cache = core.cache
    for used in range(cache.used_count):
        _write_back(cache, cache.used_slots[used])


@export
def core_cache_invalidate(core: CoreContext) -> None:
    cache = core.cache
    for used in range(cache.used_count):
        slot = cache.used_slots[used]
        _write_back(cache, slot)
        cache.tags[slot] = 0
    cache.used_count = 0


@native
def _write_back(cache: DataCache, slot: int) -> None:
    dirty = cache.dirty[slot]
    if not dirty:
        return
    cached, line = address_of(cache.data) + slot * CACHE_LINE, cache.tags[slot] * CACHE_LINE
    if dirty == -1:
        memcpy(line, cached, CACHE_LINE)
    else:
        for byte in range(CACHE_LINE):
            if dirty >> byte & 1:
                bytes_at(line)[byte] = bytes_at(cached)[byte]
    cache.dirty[slot] = 0
