// Rows of channels, as all the plain layers take them.
#pragma once

#include "common/elements.cuh"
#include "dense_params.h"

namespace tenon {

// How many rows are in use from this one to the end of its segment. It may be negative.
TENON_DEVICE int rows_from(const RowsParams& rows, uint32_t row) {
  if (!rows.counts || row >= rows.count) return rows.count - row;
  return __ldg(rows.counts + row / rows.span) * rows.each - row % rows.span;
}

TENON_DEVICE bool has_row(const RowsParams& rows, uint32_t row) { return rows_from(rows, row) > 0; }

template <class T>
TENON_DEVICE T* row_of(const RowsParams& rows, int64_t row) {
  return static_cast<T*>(rows.data) + row * rows.pitch;
}

}  // namespace tenon
