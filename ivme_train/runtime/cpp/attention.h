// Causal attention with its QK-norm and RoPE. A thread takes one key head of one sequence.
//
// A block of queries meets only the keys up to its own end. As in FlashAttention
// (arXiv:2205.14135), the backward pass computes the weights again, from each query's log-sum-exp.

#pragma once

#include "norm.h"
#include "numbers.h"
#include "product.h"

constexpr index_t QUERY_BLOCK = 64;

// The QK-norm and RoPE of one head. `rope` is [2, time, size / 2]. No weight means no norm.
struct NormAndRotate {
  index_t time, size;
  float eps;
  const float *weight, *rope;

  // The rows of `x` lie `stride` apart, and `out` is [time, size].
  void forward(const real* x, index_t stride, real* out) const {
    const index_t half = size / 2;
    float gains[size];
    for (index_t c = 0; c < size; c++) gains[c] = weight ? weight[c] : 1;
    for (index_t t = 0; t < time; t++, x += stride, out += size) {
      const float *cos = rope + t * half, *sin = cos + time * half;
      const float scale = weight ? inverse_rms(x, size, eps) : 1;
      SIMD for (index_t c = 0; c < half; c++) {
        const float first = widen(x[c]) * scale * gains[c];
        const float second = widen(x[half + c]) * scale * gains[half + c];
        out[c] = narrow(first * cos[c] - second * sin[c]);
        out[half + c] = narrow(second * cos[c] + first * sin[c]);
      }
    }
  }

  // Writes `d_x`, which is laid out as `x`, and adds to `d_weight`. It spoils `d_out`.
  void backward(const real* x, index_t stride, float* d_out, real* d_x, float* d_weight) const {
    const index_t half = size / 2;
    for (index_t t = 0; t < time; t++, x += stride, d_x += stride, d_out += size) {
      const float *cos = rope + t * half, *sin = cos + time * half;
      SIMD for (index_t c = 0; c < half; c++) {
        const float first = d_out[c], second = d_out[half + c];
        d_out[c] = first * cos[c] + second * sin[c];
        d_out[half + c] = second * cos[c] - first * sin[c];
      }
      float through_norm[size];
      std::fill_n(through_norm, size, 0.f);
      if (weight) normalize_backward(1, size, eps, x, weight, d_out, through_norm, d_weight);
      const float* gradient = weight ? through_norm : d_out;
      SIMD for (index_t c = 0; c < size; c++) d_x[c] = narrow(gradient[c]);
    }
  }
};

// A row of `qkv` holds the query heads, the key heads and the value heads, each of `size`.
struct Heads {
  index_t batch, time, heads, key_heads, size;
  Positions positions;
  NormAndRotate for_q, for_k;

  index_t stride() const { return (heads + 2 * key_heads) * size; }
  // The distance between the rows of a block's scores. A power of two would share cache sets.
  index_t room() const { return ceil_div(time, QUERY_BLOCK) * QUERY_BLOCK + 32; }
};

// Returns the multiple of v that is nearest to y.
static float share_along(const real* y, const real* v, index_t size) {
  const float squares = sum_of(size, [=](index_t c) { return widen(v[c]) * widen(v[c]); });
  const float product = sum_of(size, [=](index_t c) { return widen(y[c]) * widen(v[c]); });
  return product / std::max(squares, 1e-24f);
}

// XSA: the running threads write each head of `attended` less its part along the own value.
static void exclude_own_values(const Heads& h, const real* qkv, const real* attended, real* out) {
  share_blocks(h.batch * h.time, [&](index_t first, index_t count) {
    for (index_t index = first * h.heads; index < (first + count) * h.heads; index++) {
      const index_t row = index / h.heads, own = index % h.heads / (h.heads / h.key_heads);
      const index_t at = index * h.size;
      const real* v = qkv + row * h.stride() + (h.heads + h.key_heads + own) * h.size;
      const float share = share_along(attended + at, v, h.size);
      SIMD for (index_t c = 0; c < h.size; c++)
        out[at + c] = narrow(widen(attended[at + c]) - share * widen(v[c]));
    }
  });
}

// Takes one head's gradient `d_y` back through that, in place, and adds to `d_v`.
static void exclude_own_value_backward(const real* y, const real* v, index_t size, real* d_y,
                                       float* d_v) {
  const float of_y = share_along(y, v, size), of_d = share_along(d_y, v, size);
  SIMD for (index_t c = 0; c < size; c++) {
    const float rest = widen(y[c]) - of_y * widen(v[c]), d = widen(d_y[c]) - of_d * widen(v[c]);
    d_v[c] -= of_y * d + of_d * rest;
    d_y[c] = narrow(d);
  }
}

// The running threads write `out` [batch, time, heads, size] and `log_totals` [batch, heads, time].
static void attention(const Heads& h, const real* qkv, real* out, float* log_totals) {
  const index_t time = h.time, heads = h.heads, key_heads = h.key_heads, size = h.size;
  const index_t stride = h.stride(), room = h.room();
  const index_t group = heads / key_heads, out_stride = heads * size;
  const NormAndRotate for_q = h.for_q, for_k = h.for_k;
  const float scale = 1 / std::sqrt(float(size));
  SHARED_FOR for (index_t task = 0; task < h.batch * key_heads; task++) {
    const index_t sequence = task / key_heads, key_head = task % key_heads;
    const real* own = qkv + sequence * time * stride;
    const Buffer<real> q(time * size), k(time * size), odds(QUERY_BLOCK * room);
    const Buffer<float> scores(QUERY_BLOCK * room);
    const Packing for_keys(time, size), for_values(size, time);
    for_k.forward(own + (heads + key_head) * size, stride, k);
    const real* v = own + (heads + key_heads + key_head) * size;
    const Operand keys = for_keys.pack(rows_of(k.data(), time, size, size));
    const Operand values = for_values.pack(rows_of(v, time, size, stride).transposed());

    for (index_t head = key_head * group; head < (key_head + 1) * group; head++) {
      for_q.forward(own + head * size, stride, q);
      for (index_t first = 0; first < time; first += QUERY_BLOCK) {
        const index_t count = std::min(QUERY_BLOCK, time - first), stop = first + count;
        const Operand queries = Packing::in_place(rows_of(q + first * size, count, size, size));
        multiply(queries, keys.some_items(0, stop), write_to(scores.data(), room));

        float shares[QUERY_BLOCK];
        for (index_t r = 0; r < count; r++) {
          float* score = scores + r * room;
          real* own_odds = odds + r * room;
          const index_t visible = first + r + 1, padded = ceil_div(visible, 32) * 32;
          const index_t hidden = first + r - h.positions.of(sequence * time + first + r);
          std::fill_n(score, hidden, -INFINITY);  // the keys of earlier sequences
          std::fill(score + visible, score + padded, -INFINITY);
          const float highest = scale * highest_of(padded, [=](index_t c) { return score[c]; });
          const float total = sum_of(padded, [=](index_t c) {
            const float x = exponential(scale * score[c] - highest);
            own_odds[c] = narrow(x);
            return x;
          });
          std::fill_n(own_odds, hidden, 0);
          std::fill(own_odds + visible, own_odds + first + QUERY_BLOCK, 0);
          shares[r] = 1 / total;
          log_totals[(sequence * heads + head) * time + first + r] = highest + std::log(total);
        }

        real* corner = out + (sequence * time + first) * out_stride + head * size;
        multiply(Packing::in_place(rows_of(odds.data(), count, stop, room)), values,
                 [=, &shares](index_t r, index_t c, float x) {
                   corner[r * out_stride + c] = narrow(x * shares[r]);
                 });
      }
    }
  }
}

// With `xsa`, `d_out` is the gradient after `exclude_own_values`, and is spoilt.
static void attention_backward(const Heads& h, bool xsa, const real* qkv, const real* out,
                               const float* log_totals, real* d_out, real* d_qkv,
                               const PartialSums& d_q_norm, const PartialSums& d_k_norm) {
  const index_t time = h.time, heads = h.heads, key_heads = h.key_heads, size = h.size;
  const index_t stride = h.stride(), room = h.room();
  const index_t group = heads / key_heads, out_stride = heads * size;
  const NormAndRotate for_q = h.for_q, for_k = h.for_k;
  const float scale = 1 / std::sqrt(float(size));
  SHARED_FOR for (index_t task = 0; task < h.batch * key_heads; task++) {
    const index_t sequence = task / key_heads, key_head = task % key_heads;
    const index_t k_at = sequence * time * stride + (heads + key_head) * size;
    const index_t v_at = k_at + key_heads * size;
    const Buffer<real> q(time * size), k(time * size), block(QUERY_BLOCK * room);
    const Buffer<float> d_q(time * size), d_k(time * size), d_v(time * size);
    const Packing for_keys(time, size), for_key_channels(size, time), for_values(time, size);
    const Packing for_block(time, QUERY_BLOCK), for_channels(size, QUERY_BLOCK);
    std::fill_n(d_k.data(), time * size, 0.f);
    std::fill_n(d_v.data(), time * size, 0.f);
    for_k.forward(qkv + k_at, stride, k);
    const Matrix<real> key_rows = rows_of(k.data(), time, size, size);
    const Operand keys = for_keys.pack(key_rows);
    const Operand key_channels = for_key_channels.pack(key_rows.transposed());
    const Operand values = for_values.pack(rows_of(qkv + v_at, time, size, stride));

    for (index_t head = key_head * group; head < (key_head + 1) * group; head++) {
      const index_t q_at = sequence * time * stride + head * size;
      for_q.forward(qkv + q_at, stride, q);
      for (index_t first = 0; first < time; first += QUERY_BLOCK) {
        const index_t count = std::min(QUERY_BLOCK, time - first), stop = first + count;
        const index_t at = (sequence * time + first) * out_stride + head * size;
        for (index_t r = 0; xsa && r < count; r++) {
          exclude_own_value_backward(out + at + r * out_stride, qkv + v_at + (first + r) * stride,
                                     size, d_out + at + r * out_stride, d_v + (first + r) * size);
        }
        const Matrix<real> queries = rows_of(q + first * size, count, size, size);
        const Matrix<real> d_rows = rows_of(d_out + at, count, size, out_stride);
        // The block first holds the attention's weights, and then the gradient of its scores.
        real* cells = block;
        const Matrix<real> by_query = rows_of(cells, count, stop, room);

        const float* log_total = log_totals + (sequence * heads + head) * time + first;
        multiply(Packing::in_place(queries), keys.some_items(0, stop),
                 [=](index_t r, index_t c, float score) {
                   cells[r * room + c] = narrow(exponential(scale * score - log_total[r]));
                 });
        for (index_t r = 0; r < count; r++) {
          real* own = cells + r * room;
          std::fill_n(own, first + r - h.positions.of(sequence * time + first + r), 0);
          std::fill(own + first + r + 1, own + first + QUERY_BLOCK, 0);
        }
        multiply(for_block.pack(by_query.transposed()), for_channels.pack(d_rows.transposed()),
                 add_to(d_v, size));

        // Softmax's backward pass needs sum(weight * d_weight) for each query. That is out . d_out.
        float means[QUERY_BLOCK];
        for (index_t r = 0; r < count; r++) {
          const real *y = out + at + r * out_stride, *d_y = d_out + at + r * out_stride;
          means[r] = sum_of(size, [=](index_t c) { return widen(y[c]) * widen(d_y[c]); });
        }
        multiply(Packing::in_place(d_rows), values.some_items(0, stop),
                 [=, &means](index_t r, index_t c, float d_weight) {
                   real& cell = cells[r * room + c];
                   cell = narrow(scale * widen(cell) * (d_weight - means[r]));
                 });
        multiply(Packing::in_place(by_query), key_channels, write_to(d_q + first * size, size));
        multiply(for_block.pack(by_query.transposed()), for_channels.pack(queries.transposed()),
                 add_to(d_k, size));
      }
      for_q.backward(qkv + q_at, stride, d_q, d_qkv + q_at, d_q_norm.part(task));
    }
    for_k.backward(qkv + k_at, stride, d_k, d_qkv + k_at, d_k_norm.part(task));
    for (index_t t = 0; t < time; t++) {
      SIMD for (index_t c = 0; c < size; c++)
        d_qkv[v_at + t * stride + c] = narrow(d_v[t * size + c]);
    }
  }
}
