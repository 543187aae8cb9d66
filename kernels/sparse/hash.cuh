// The table from keys to rows. It has more slots than keys, and their number is not a multiple of 3.
#pragma once

#include "geometry.cuh"

namespace tenon {

constexpr uint32_t kNoRow = ~0u;

// Runs of eight keys stay together, so that neighbours along the last axis share a sector of memory.
TENON_DEVICE uint64_t first_slot(const HashParams& hash, uint64_t key) {
  uint64_t mixed = (key >> 3) * 0x9e3779b97f4a7c15ull;
  mixed = (mixed ^ mixed >> 32) * 0x9e3779b97f4a7c15ull;
  return __umul64hi(mixed, hash.slots - 8) + key % 8;
}

// A step of nine clears a run in one go, and still visits every slot.
TENON_DEVICE uint64_t next_slot(const HashParams& hash, uint64_t slot) {
  return slot + 9 < hash.slots ? slot + 9 : slot + 9 - hash.slots;
}

// Returns another row that gave the same key, or kNoRow.
TENON_DEVICE uint32_t insert(const HashParams& hash, uint64_t key, uint32_t row) {
  for (uint64_t slot = first_slot(hash, key);; slot = next_slot(hash, slot)) {
    const uint64_t held = atomicCAS(reinterpret_cast<unsigned long long*>(hash.keys + slot), kNoKey, key);
    if (held == kNoKey || held == key) return atomicMin(hash.rows + slot, row);
  }
}

TENON_DEVICE uint32_t find(const HashParams& hash, uint64_t key) {
  if (key == kNoKey) return kNoRow;
  for (uint64_t slot = first_slot(hash, key);; slot = next_slot(hash, slot)) {
    const uint64_t held = __ldg(hash.keys + slot);
    if (held == key) return __ldg(hash.rows + slot);
    if (held == kNoKey) return kNoRow;
  }
}

}  // namespace tenon
