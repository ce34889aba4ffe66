// AdamW, and the sparse gradient of a large table of which a step reads few rows.

#pragma once

#include "numbers.h"

extern "C" {

// ---- Writes the different values of `ids` in order, and returns their number. `place_of` gets
// each one's place among them, and -1 for the rest of the table's `size` rows.

int distinct_rows(int, index_t count, const int64_t* ids, index_t size, int64_t* distinct,
                  int32_t* place_of) {
  std::fill_n(place_of, size, 0);
  for (index_t i = 0; i < count; i++) place_of[ids[i]] = 1;
  int32_t found = 0;
  for (index_t id = 0; id < size; id++) {
    const int32_t is_used = place_of[id];
    distinct[found] = id;
    place_of[id] = is_used ? found : -1;
    found += is_used;
  }
  return found;
}

// Sums `rows` [count, width] by their ids, times `scale`. They are float or else `real`.
void sum_rows(int threads, index_t count, index_t width, const int64_t* ids, const void* rows,
              index_t are_float, float scale, const int32_t* place_of, index_t places,
              float* sums) {
  PARALLEL_FOR for (index_t part = 0; part < threads; part++) {
    const index_t first = part * places / threads, stop = (part + 1) * places / threads;
    std::fill(sums + first * width, sums + stop * width, 0.f);
    for (index_t i = 0; i < count; i++) {
      const index_t place = place_of[ids[i]];
      if (place < first || place >= stop) continue;
      const auto add = [=](auto* row) {
        SIMD for (index_t c = 0; c < width; c++) sums[place * width + c] += scale * widen(row[c]);
      };
      if (are_float) add(static_cast<const float*>(rows) + i * width);
      else add(static_cast<const real*>(rows) + i * width);
    }
  }
}

// ---- AdamW's step for a table [size, width]. Its gradient is `rows` [count, width] at the sorted
// `ids` and zero elsewhere, or all rows if `ids` is null. `step_size` and `root_correction` include
// Adam's bias corrections.

void adamw(int threads, index_t size, index_t width, index_t count, const int64_t* ids,
           const float* rows, float kept, float step_size, float root_correction, float share1,
           float share2, float eps, float* table, float* means, float* squares) {
  constexpr index_t TASK_ROWS = 512;
  if (size <= TASK_ROWS) threads = 1;
  const Buffer<float> zeros(width);
  std::fill_n(zeros.data(), width, 0.f);
  PARALLEL_FOR for (index_t first = 0; first < size; first += TASK_ROWS) {
    const index_t stop = std::min(size, first + TASK_ROWS);
    index_t next = ids ? std::lower_bound(ids, ids + count, first) - ids : first;
    for (index_t id = first; id < stop; id++) {
      const bool is_listed = !ids || (next < count && ids[next] == id);
      const float* gradient = is_listed ? rows + next++ * width : zeros.data();
      SIMD for (index_t c = 0; c < width; c++) {
        const index_t at = id * width + c;
        float mean = means[at] + share1 * (gradient[c] - means[at]);
        float square = squares[at] + share2 * (gradient[c] * gradient[c] - squares[at]);
        // Those of a rare token would fade into subnormal numbers, which are slow.
        means[at] = mean = std::abs(mean) < 1e-30f ? 0 : mean;
        squares[at] = square = square < 1e-35f ? 0 : square;
        const float size = std::sqrt(square) * root_correction + eps;
        table[at] = kept * table[at] - step_size * mean / size;
      }
    }
  }
}

}  // extern "C"
