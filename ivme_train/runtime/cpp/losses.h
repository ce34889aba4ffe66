// Cross-entropy, over the whole vocabulary or over each span's candidates.

#pragma once

#include "numbers.h"
#include "product.h"

// Returns the loss of the first of a row's `count` targets, and spoils its logits. It writes their
// gradient for all the targets with their weights, unless `gradient` is null.
static float row_loss(float* logits, index_t size, const int64_t* targets, const float* weights,
                      index_t count, real* gradient) {
  const float highest = highest_of(size, [=](index_t v) { return logits[v]; });
  const float first = logits[targets[0]];
  float* odds = logits;
  const float total =
      sum_of(size, [=](index_t v) { return odds[v] = exponential(logits[v] - highest); });
  const float loss = highest + std::log(total) - first;
  if (!gradient) return loss;
  const float share = sum_of(count, [=](index_t t) { return weights[t]; }) / total;
  SIMD for (index_t v = 0; v < size; v++) gradient[v] = narrow(odds[v] * share);
  // A token may be a target several times, so its gradient is rounded after the last.
  float plain[count];
  for (index_t t = 0; t < count; t++) plain[t] = odds[targets[t]] * share;
  for (index_t t = 0; t < count; t++) odds[targets[t]] = plain[t];
  for (index_t t = 0; t < count; t++) gradient[targets[t]] = narrow(odds[targets[t]] -= weights[t]);
  return loss;
}

extern "C" {

// ---- The loss of each row of `hidden` [rows, width] over all `size` rows of `head`, for one
// target with a weight. It writes `d_hidden` and adds to `d_head`, unless those are null.

void cross_entropy(int threads, index_t rows, index_t width, index_t size, const real* hidden,
                   const float* head, const int64_t* targets, const float* weights, float* losses,
                   real* d_hidden, float* d_head) {
  // Few rows' logits stay in the cache. If the head does not, more rows must share each read of it.
  const index_t at_once = size * width <= 1 << 21 ? 24 : 72;
  const index_t chunk = std::min(rows, ceil_div(512, at_once * threads) * at_once * threads);
  const Packing for_tokens(size, width), for_channels(width, d_hidden ? size : 0);
  const Buffer<real> d_logits(d_hidden ? chunk * size : 0);
  const Buffer<float*> gradient_rows(size);
  for (index_t v = 0; d_head && v < size; v++) gradient_rows[v] = d_head + v * width;
#pragma omp parallel num_threads(threads)
  {
    const Matrix<float> table = rows_of(head, size, width, width);
    const Operand tokens = for_tokens.pack_together(table);
    const Operand channels = d_hidden ? for_channels.pack_together(table.transposed()) : Operand{};
    const index_t room = size + 16;
    const Buffer<float> logits(at_once * room);
    const Packing for_rows(at_once, (size | width) % PER_WORD ? std::max(size, width) : 0);
    for (index_t start = 0; start < rows; start += chunk) {
      const index_t stop = std::min(rows, start + chunk);
      SHARED_FOR for (index_t first = start; first < stop; first += at_once) {
        const index_t count = std::min(at_once, stop - first);
        multiply(for_rows.as_left(rows_of(hidden + first * width, count, width, width)), tokens,
                 write_to(logits.data(), room));
        real* gradients = d_hidden ? d_logits + (first - start) * size : nullptr;
        for (index_t r = 0, row = first; r < count; r++, row++) {
          losses[row] = row_loss(logits + r * room, size, targets + row, weights + row, 1,
                                 gradients ? gradients + r * size : nullptr);
        }
        if (!gradients) continue;
        multiply(for_rows.as_left(rows_of(gradients, count, size, size)), channels,
                 write_to(d_hidden + first * width, width));
      }
      if (!d_head) continue;
      const real* states = hidden + start * width;
      add_weight_gradient(stop - start, width, size, states, d_logits, gradient_rows);
#pragma omp barrier
    }
  }
}

// ---- The loss of each span of `rows` positions over its `size` candidates, with its products.
// `candidates` and `offsets` are [spans, size], and `places` and `weights` [spans, rows, count].
// `d_candidates` [spans, size, width] is the gradient of the candidates' rows of `head`.

void sampled_cross_entropy(int threads, index_t spans, index_t rows, index_t width, index_t size,
                           index_t count, const real* hidden, const float* head,
                           const int64_t* candidates, const float* offsets, const int64_t* places,
                           const float* weights, float* losses, real* d_hidden,
                           real* d_candidates) {
  constexpr index_t AT_ONCE = 24, AHEAD = 8;
  const index_t room = ceil_div(size, 64) * 64 + 32;  // rows of 2^n bytes would share cache sets
  PARALLEL_FOR for (index_t span = 0; span < spans; span++) {
    const int64_t* chosen = candidates + span * size;
    const float* offset = offsets + span * size;
    const Buffer<real> table(size * width), d_logits(rows * room);
    const Buffer<float> logits(AT_ONCE * room);
    // The table is packed twice in the same memory, which has room for either way round.
    const Packing for_table(size + PANEL, width + 2 * PANEL), for_states(rows, width);
    for (index_t k = 0; k < size; k++) {
      const float* from = head + chosen[k] * width;
      const float* later = head + chosen[std::min(k + AHEAD, size - 1)] * width;
      for (index_t c = 0; c < width; c += 16) __builtin_prefetch(later + c);
      SIMD for (index_t c = 0; c < width; c++) table[k * width + c] = narrow(from[c]);
    }

    const Matrix<real> table_rows = rows_of(table.data(), size, width, width);
    const Operand tokens = for_table.pack(table_rows);
    for (index_t first = 0; first < rows; first += AT_ONCE) {
      const index_t taken = std::min(AT_ONCE, rows - first), at = span * rows + first;
      float* out = logits;
      multiply(for_states.as_left(rows_of(hidden + at * width, taken, width, width)), tokens,
               [=](index_t r, index_t k, float x) { out[r * room + k] = x + offset[k]; });
      for (index_t r = 0; r < taken; r++) {
        real* gradient = d_logits + (first + r) * room;
        gradient[size] = 0;  // which completes the last word
        losses[at + r] = row_loss(out + r * room, size, places + (at + r) * count,
                                  weights + (at + r) * count, count, gradient);
      }
    }

    const Matrix<real> gradients = rows_of(d_logits.data(), rows, size, room);
    multiply(Packing::in_place(gradients), for_table.pack(table_rows.transposed()),
             write_to(d_hidden + span * rows * width, width));
    const Packing for_channels(width, rows), for_gradients(BLOCK_ROWS, rows);
    const Matrix<real> states = rows_of(hidden + span * rows * width, rows, width, width);
    const Operand channels = for_channels.pack(states.transposed());
    for (index_t k = 0; k < size; k += BLOCK_ROWS) {
      const Matrix<real> some = rows_of(d_logits + k, rows, std::min(BLOCK_ROWS, size - k), room);
      multiply(for_gradients.pack(some.transposed()), channels,
               write_to(d_candidates + (span * size + k) * width, width));
    }
  }
}

}  // extern "C"
