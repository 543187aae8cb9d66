// The table from keys to rows. It has more slots than keys, and their number is not a multiple of 3.
#pragma once

#include "geometry.cuh"

namespace tenon {

constexpr uint32_t kNoRow = ~0u;

// Runs of eight keys stay together, so that neighbours along the last axis share a sector of memory.
TENON_DEVICE uint32_t first_slot(const HashParams& hash, uint64_t key) {
  uint32_t mixed = uint32_t(key >> 3) * 0x9e3779b1u + uint32_t(key >> 35) * 0x85ebca77u;
  mixed = (mixed ^ mixed >> 15) * 0xc2b2ae3du;
  return __umulhi(mixed, hash.slots - 8) + uint32_t(key) % 8;
}

// A step of nine clears a run in one go, and still visits every slot.
TENON_DEVICE uint32_t next_slot(const HashParams& hash, uint32_t slot) { return min(slot + 9, slot + 9 - hash.slots); }

// Returns another row that gave the same key, or kNoRow.
TENON_DEVICE uint32_t insert(const HashParams& hash, uint64_t key, uint32_t row) {
  for (uint32_t slot = first_slot(hash, key);; slot = next_slot(hash, slot)) {
    const uint64_t held = atomicCAS(reinterpret_cast<unsigned long long*>(hash.keys + slot), kNoKey, key);
    if (held == kNoKey || held == key) return atomicMin(hash.rows + slot, row);
  }
}

template <int N>
struct Rows {
  uint32_t at[N];
};

// The searches go in step, so that their waits overlap.
template <int N>
TENON_DEVICE Rows<N> find_each(const HashParams& hash, const uint64_t (&keys)[N]) {
  uint32_t slots[N];
  uint64_t held[N];
  bool searching[N], any;
#pragma unroll
  for (int i = 0; i < N; ++i) slots[i] = first_slot(hash, keys[i]), held[i] = kNoKey, searching[i] = keys[i] != kNoKey;
  do {
    any = false;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (searching[i]) held[i] = __ldg(hash.keys + slots[i]);
    }
#pragma unroll
    for (int i = 0; i < N; ++i) {
      any |= searching[i] = held[i] != keys[i] && held[i] != kNoKey;
      if (searching[i]) slots[i] = next_slot(hash, slots[i]);
    }
  } while (any);
  Rows<N> rows;
#pragma unroll
  for (int i = 0; i < N; ++i) rows.at[i] = held[i] == kNoKey ? kNoRow : __ldg(hash.rows + slots[i]);
  return rows;
}

TENON_DEVICE uint32_t find(const HashParams& hash, uint64_t key) { return find_each<1>(hash, {key}).at[0]; }

}  // namespace tenon
