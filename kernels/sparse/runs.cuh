// Totals over the runs of equal keys in a sorted list, in a time that does not depend on how long the runs are. Scans
// put thousands of points into one cell, at the sensor or as padding.
//
// From its start, a run falls into whole pieces of RUN_PIECE^2 terms, then of RUN_PIECE, and then single terms. A
// launch for each size totals the pieces, and a thread then adds up at most RUN_PIECE - 1 of each size but the largest.
// Pieces of n terms do not overlap, so the one that starts at position i can have slot i / n. The order of the sums
// depends only on the run, and `crates/tenon-sparse/src/cpu/totals.rs` keeps the same.
//
// `Terms` has a type `Value`, `at(position, column)` and `combine(earlier, later)`.
#pragma once

#include "reduce.cuh"

namespace tenon {

// Where the run that includes `position` ends, or `limit`. Most are short, so the steps start small.
TENON_DEVICE uint32_t end_of_run(const uint64_t* keys, uint32_t position, uint32_t limit) {
  const uint64_t key = __ldg(keys + position);
  uint32_t step = 1;
  while (step < limit - position && __ldg(keys + position + step) == key) position += step, step *= 2;
  return position + 1 + lower_bound(keys + position + 1, min(step, limit - position) - 1, key + 1);
}

TENON_DEVICE uint32_t terms_of_level(int level) {
  return level == 0 ? 1 : level == 1 ? RUN_PIECE : RUN_PIECE * RUN_PIECE;
}

template <class Terms>
TENON_DEVICE typename Terms::Value& piece_at(const RunParams& runs, int level, uint32_t position, uint32_t column) {
  return static_cast<typename Terms::Value*>(
      runs.pieces[level - 1])[size_t{position / terms_of_level(level)} * runs.columns + column];
}

// Of `count` pieces of one level from `position` on, of which there is at least one.
template <int kLevel, class Terms>
TENON_DEVICE auto total_of_pieces(const RunParams& runs, const Terms& terms, uint32_t position, uint32_t count,
                                  uint32_t column) {
  const auto piece = [&](uint32_t index) {
    if constexpr (kLevel == 0) return terms.at(position + index, column);
    else return piece_at<Terms>(runs, kLevel, position + index * terms_of_level(kLevel), column);
  };
  // Several loads are on their way at a time.
  constexpr uint32_t kAtOnce = 4;
  typename Terms::Value total = piece(0);
  uint32_t done = 1;
  for (; done + kAtOnce <= count; done += kAtOnce) {
    typename Terms::Value values[kAtOnce];
#pragma unroll
    for (uint32_t i = 0; i < kAtOnce; ++i) values[i] = piece(done + i);
#pragma unroll
    for (uint32_t i = 0; i < kAtOnce; ++i) total = terms.combine(total, values[i]);
  }
#pragma unroll 1
  for (; done < count; ++done) total = terms.combine(total, piece(done));
  return total;
}

// The launch for the pieces of `runs.level`. An item is one column of one slot.
template <class Terms>
TENON_DEVICE void total_pieces(const RunParams& runs, const Terms& terms, uint64_t unused_key) {
  const uint32_t size = terms_of_level(runs.level);
  for_each_item(int64_t{runs.count / size} * runs.columns, [&](int64_t slot) {
    // A piece that starts in the slot includes its last position, and reaches half its size to one side of that.
    const uint32_t column = take(slot, runs.columns), last = (slot + 1) * size - 1;
    const uint64_t key = __ldg(runs.keys + last);
    const auto in_run = [&](uint32_t position) { return position < runs.count && __ldg(runs.keys + position) == key; };
    if (key == unused_key || !(in_run(last - size / 2) || in_run(last + size / 2))) return;
    const uint32_t first = last - (last - lower_bound(runs.keys, last, key)) % size;
    if (!in_run(first + size - 1)) return;
    piece_at<Terms>(runs, runs.level, first, column) = runs.level == 1
                                                           ? total_of_pieces<0>(runs, terms, first, RUN_PIECE, column)
                                                           : total_of_pieces<1>(runs, terms, first, RUN_PIECE, column);
  });
}

// Of the first `length` terms of the run from `start`; zeros if there are none.
template <class Terms>
TENON_DEVICE auto total_of_run(const RunParams& runs, const Terms& terms, uint32_t start, uint32_t length,
                               uint32_t column) {
  const uint32_t counts[] = {length % RUN_PIECE, length / RUN_PIECE % RUN_PIECE, length / terms_of_level(2)};
  typename Terms::Value total{};
  uint32_t position = start;
  const auto take_in = [&](typename Terms::Value part, int level) {
    total = position == start ? part : terms.combine(total, part);
    position += counts[level] * terms_of_level(level);
  };
  if (counts[2] > 0) take_in(total_of_pieces<2>(runs, terms, position, counts[2], column), 2);
  if (counts[1] > 0) take_in(total_of_pieces<1>(runs, terms, position, counts[1], column), 1);
  if (counts[0] > 0) take_in(total_of_pieces<0>(runs, terms, position, counts[0], column), 0);
  return total;
}

}  // namespace tenon
