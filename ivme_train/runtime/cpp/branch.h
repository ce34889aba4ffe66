// One branch of the residual stream. All three kinds have the same form:
//
//     parts = in(RMSNorm(x));  mixed = attention, convolution or SwiGLU of the parts;
//     result = x + dropout(out(mixed))
//
// The threads share the rows in blocks, so that a block goes from a norm to a product in the cache.

#pragma once

#include "attention.h"
#include "gates.h"
#include "norm.h"
#include "numbers.h"
#include "product.h"

// The places in a branch's list of weights. It may lack the last three.
enum { NORM, OUT, IN, EXTRA = IN + 3 };

// training/fused/transformer.py fills this in.
struct Branch {
  index_t kind;  // 'a', 'c' or 'm'
  index_t batch, time, width;
  index_t in_sizes[3];  // the outputs of the layers that make up `in`
  index_t mixed;        // the inputs of `out`
  index_t head_size, xsa;

  index_t rows() const { return batch * time; }
  index_t parts() const { return in_sizes[0] + in_sizes[1] + in_sizes[2]; }
  Heads heads(float eps, const float* const* weights, const float* rope,
              Positions positions) const {
    const NormAndRotate for_q{time, head_size, eps, weights[EXTRA], rope};
    const NormAndRotate for_k{time, head_size, eps, weights[EXTRA + 1], rope};
    const index_t queries = in_sizes[0] / head_size, keys = in_sizes[1] / head_size;
    return {batch, time, queries, keys, head_size, positions, for_q, for_k};
  }

  // Returns a row of the layers of `in`, as if they were one matrix, or null if its layer is.
  template <class T>
  T* in_row(T* const* layers, index_t row) const {
    index_t layer = 0;
    while (row >= in_sizes[layer]) row -= in_sizes[layer++];
    return layers[IN + layer] ? layers[IN + layer] + row * width : nullptr;
  }
};

// What the forward pass keeps for the backward pass, in one piece of memory.
struct Saved {
  real *normed, *parts, *mixed, *attended;  // the last is attention's output before XSA
  float* log_totals;
  index_t bytes = 0;

  Saved(const Branch& b, char* memory) {
    const auto take = [&](auto*& array, index_t size) {
      array = reinterpret_cast<std::remove_reference_t<decltype(array)>>(memory + bytes);
      bytes += ceil_div(size * sizeof *array, 64) * 64;
    };
    take(normed, b.rows() * b.width);
    take(parts, b.rows() * b.parts());
    take(mixed, b.rows() * b.mixed);
    attended = mixed;
    if (b.xsa) take(attended, b.rows() * b.mixed);
    take(log_totals, b.kind == 'a' ? b.rows() * b.mixed / b.head_size : 0);
  }
};

// Writes the layers of `in` as one matrix [parts, width].
static void stack_layers(const Branch& b, const float* const* weights, real* stacked) {
  share_blocks(b.parts(), [&](index_t first, index_t count) {
    for (index_t row = first; row < first + count; row++) {
      const float* from = b.in_row(weights, row);
      real* to = stacked + row * b.width;
      SIMD for (index_t c = 0; c < b.width; c++) to[c] = narrow(from[c]);
    }
  });
}

// Writes the factors by which dropout multiplies one position, as model/dropout.py defines them.
static void dropout_factors(const Branch& b, const int32_t* keys, index_t row, float* factors) {
  const int32_t range = 1 << 15;
  const int32_t* own = keys + row / b.time * (1 + b.time + b.width);
  const int32_t* channels = own + 1 + b.time;
  const int32_t threshold = own[0], position = own[1 + row % b.time] | 1;
  const float kept = float(range) / (range - threshold);
  SIMD for (index_t c = 0; c < b.width; c++)
    factors[c] = (position * channels[c] & (range - 1)) >= threshold ? kept : 0;
}

extern "C" {

// Returns how many lines of 64 bytes `Saved` needs.
int saved_lines(int, const Branch* b) { return Saved(*b, nullptr).bytes / 64; }

// `places` are the positions of packed sequences and `keys` those of dropout. Both may be null.
void branch(int threads, const Branch* shape, float eps, const float* const* weights,
            const float* rope, const int64_t* places, const int32_t* keys, const float* x,
            char* memory, float* result) {
  const Branch b = *shape;
  const index_t rows = b.rows(), width = b.width, parts = b.parts(), mixed = b.mixed;
  const Saved saved(b, memory);
  const Positions positions{places, b.time};
  const Buffer<real> stacked(parts * width);
  const Packing for_in(parts, width), for_out(width, mixed);
#pragma omp parallel num_threads(threads)
  {
    stack_layers(b, weights, stacked);
    const Operand in = for_in.pack_together(rows_of(stacked.data(), parts, width, width));
    const Operand out = for_out.pack_together(rows_of(weights[OUT], width, mixed, mixed));
    const Packing for_block(BLOCK_ROWS, std::max(width, mixed));
    const Buffer<float> added(BLOCK_ROWS * width), factors(width);

    const auto enter = [&](index_t first, index_t count) {
      real* normed = saved.normed + first * width;
      normalize(count, width, eps, x + first * width, weights[NORM], normed);
      multiply(for_block.as_left(rows_of(normed, count, width, width)), in,
               write_to(saved.parts + first * parts, parts));
    };
    const auto leave = [&](index_t first, index_t count) {
      multiply(for_block.as_left(rows_of(saved.mixed + first * mixed, count, mixed, mixed)), out,
               write_to(added.data(), width));
      if (!keys) std::fill_n(factors.data(), width, 1.f);
      for (index_t r = 0; r < count; r++) {
        const index_t at = (first + r) * width;
        if (keys) dropout_factors(b, keys, first + r, factors);
        SIMD for (index_t c = 0; c < width; c++)
          result[at + c] = x[at + c] + factors[c] * added[r * width + c];
      }
    };

    if (b.kind == 'm') {
      share_blocks(rows, [&](index_t first, index_t count) {
        enter(first, count);
        swiglu(count, mixed, saved.parts + first * parts, saved.mixed + first * mixed);
        leave(first, count);
      });
    } else if (b.kind == 'c') {
      share_blocks(rows, enter);
      share_blocks(rows, [&](index_t first, index_t count) {
        gated_convolution(first, count, positions, width, saved.parts, weights[EXTRA], saved.mixed);
        leave(first, count);
      });
    } else {
      const Heads heads = b.heads(eps, weights, rope, positions);
      share_blocks(rows, enter);
      attention(heads, saved.parts, saved.attended, saved.log_totals);
      if (b.xsa) exclude_own_values(heads, saved.parts, saved.attended, saved.mixed);
      share_blocks(rows, leave);
    }
  }
}

// `d_x` holds the gradient of the result, and becomes that of `x`. The weights' gradients are added
// to `gradients`, where those of frozen weights are null.
void branch_backward(int threads, const Branch* shape, float eps, const float* const* weights,
                     const float* rope, const int64_t* places, const int32_t* keys, const float* x,
                     char* memory, float* const* gradients, float* d_x) {
  const Branch b = *shape;
  const index_t rows = b.rows(), width = b.width, parts = b.parts(), mixed = b.mixed;
  const Saved saved(b, memory);
  const Positions positions{places, b.time};
  const Buffer<real> stacked(parts * width), d_added(rows * width), d_parts(rows * parts);
  const Buffer<real> d_mixed(b.kind == 'm' ? 0 : rows * mixed);
  const Packing for_in(width, parts), for_out(mixed, width);
  const index_t blocks = ceil_div(rows, BLOCK_ROWS);
  const index_t tasks = b.kind == 'a' ? b.batch * b.in_sizes[1] / b.head_size : 0;
  const PartialSums d_norm(blocks, width), d_taps(b.kind == 'c' ? blocks : 0, 3 * width);
  const PartialSums d_q_norm(tasks, b.head_size), d_k_norm(tasks, b.head_size);
#pragma omp parallel num_threads(threads)
  {
    stack_layers(b, weights, stacked);
    const Operand in =
        for_in.pack_together(rows_of(stacked.data(), parts, width, width).transposed());
    const Operand out =
        for_out.pack_together(rows_of(weights[OUT], width, mixed, mixed).transposed());
    const Packing for_block(BLOCK_ROWS, std::max(width, parts));
    const Buffer<real> own_d_mixed(BLOCK_ROWS * mixed);
    const Buffer<float> d_normed(BLOCK_ROWS * width), factors(width);

    const auto undo_leave = [&](index_t first, index_t count, real* d_block) {
      if (!keys) std::fill_n(factors.data(), width, 1.f);
      for (index_t row = first; row < first + count; row++) {
        if (keys) dropout_factors(b, keys, row, factors);
        SIMD for (index_t c = 0; c < width; c++)
          d_added[row * width + c] = narrow(factors[c] * d_x[row * width + c]);
      }
      multiply(for_block.as_left(rows_of(d_added + first * width, count, width, width)), out,
               write_to(d_block, mixed));
    };
    const auto undo_enter = [&](index_t first, index_t count) {
      multiply(for_block.as_left(rows_of(d_parts + first * parts, count, parts, parts)), in,
               write_to(d_normed.data(), width));
      normalize_backward(count, width, eps, x + first * width, weights[NORM], d_normed.data(),
                         d_x + first * width, d_norm.part(first / BLOCK_ROWS));
    };

    if (b.kind == 'm') {
      share_blocks(rows, [&](index_t first, index_t count) {
        undo_leave(first, count, own_d_mixed);
        const index_t at = first * parts;
        swiglu_backward(count, mixed, saved.parts + at, own_d_mixed, d_parts + at);
        undo_enter(first, count);
      });
    } else {
      share_blocks(rows, [&](index_t first, index_t count) {
        undo_leave(first, count, d_mixed + first * mixed);
      });
      if (b.kind == 'a') {
        const Heads heads = b.heads(eps, weights, rope, positions);
        attention_backward(heads, b.xsa, saved.parts, saved.attended, saved.log_totals,
                           d_mixed, d_parts, d_q_norm, d_k_norm);
      }
      share_blocks(rows, [&](index_t first, index_t count) {
        if (b.kind == 'c') {
          gated_convolution_backward(first, count, positions, width, saved.parts, weights[EXTRA],
                                     d_mixed, d_parts, d_taps.part(first / BLOCK_ROWS));
        }
        undo_enter(first, count);
      });
    }

    const Buffer<float*> in_rows(parts), out_rows(width);
    for (index_t row = 0; row < parts; row++) in_rows[row] = b.in_row(gradients, row);
    for (index_t row = 0; row < width; row++)
      out_rows[row] = gradients[OUT] ? gradients[OUT] + row * mixed : nullptr;
    add_weight_gradient(rows, width, parts, saved.normed, d_parts, in_rows);
    add_weight_gradient(rows, mixed, width, saved.mixed, d_added, out_rows);
  }
  d_norm.add_to(gradients[NORM]);
  d_taps.add_to(gradients[EXTRA]);
  d_q_norm.add_to(gradients[EXTRA]);
  d_k_norm.add_to(gradients[EXTRA + 1]);
}

// ---- The model's last norm. Its backward pass writes `d_x`, and adds to `d_weight`.

void final_norm(int threads, index_t rows, index_t width, float eps, const float* x,
                const float* weight, real* normed) {
#pragma omp parallel num_threads(threads)
  share_blocks(rows, [=](index_t first, index_t count) {
    normalize(count, width, eps, x + first * width, weight, normed + first * width);
  });
}

void final_norm_backward(int threads, index_t rows, index_t width, float eps, const float* x,
                         const float* weight, const real* d_normed, float* d_weight, float* d_x) {
  const PartialSums sums(ceil_div(rows, BLOCK_ROWS), width);
#pragma omp parallel num_threads(threads)
  share_blocks(rows, [&](index_t first, index_t count) {
    const index_t at = first * width;
    std::fill_n(d_x + at, count * width, 0.f);
    normalize_backward(count, width, eps, x + at, weight, d_normed + at, d_x + at,
                       sums.part(first / BLOCK_ROWS));
  });
  sums.add_to(d_weight);
}

}  // extern "C"
