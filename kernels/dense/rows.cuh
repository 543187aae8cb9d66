// Rows of channels, as all the plain layers take them.
#pragma once

#include "common/elements.cuh"
#include "dense_params.h"

namespace tenon {

TENON_DEVICE bool has_row(const RowsParams& rows, uint32_t row) {
  return row < rows.count && (!rows.counts || row % rows.span < uint32_t(rows.counts[row / rows.span]) * rows.each);
}

template <class T>
TENON_DEVICE T* row_of(const RowsParams& rows, int64_t row) {
  return static_cast<T*>(rows.data) + row * rows.pitch;
}

}  // namespace tenon
