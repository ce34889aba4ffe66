// What a sampled softmax looks up and draws: neighbors in the text, and each span's candidates.

#pragma once

#include "numbers.h"

// Returns the largest number that `count` of the values reach, by settling its bits from the top.
// The values are positive, so their bits are in their own order.
static float highest_reached_by(index_t count, const float* values, index_t size) {
  uint32_t bits = 0;
  for (uint32_t bit = 1u << 30; bit; bit >>= 1) {
    const float trial = float_from_bits(bits | bit);
    int32_t reaching = 0;
#pragma omp simd reduction(+ : reaching)
    for (index_t i = 0; i < size; i++) reaching += values[i] >= trial;
    if (reaching >= count) bits |= bit;
  }
  return float_from_bits(bits);
}

// Writes how many of the `sorted` numbers come before each key. The searches go down together, so
// that their reads of memory overlap.
template <class Before>
static void search(const int64_t* sorted, index_t size, const int64_t* keys, index_t count,
                   index_t* places, Before comes_before) {
  std::fill_n(places, count, 0);
  for (index_t left = size; left > 1; left -= left / 2) {
    for (index_t i = 0; i < count; i++)
      places[i] += comes_before(sorted[places[i] + left / 2 - 1], keys[i]) * (left / 2);
  }
  for (index_t i = 0; i < count; i++) places[i] += comes_before(sorted[places[i]], keys[i]);
}

extern "C" {

// ---- The soft targets of training/losses/soft_targets.py. `ids` and `labels` are [rows, time],
// and `tokens` and `weights` [rows, time, 1 + neighbors]. A label below 0 is not scored. `sorted`
// and `next_tokens` describe the text's `size` positions, and `bits` the `context` parts of a key.

void soft_targets(int threads, index_t rows, index_t time, index_t neighbors, const int64_t* ids,
                  const int64_t* labels, const int64_t* seeds, const float* uniform,
                  index_t numbers, index_t size, const int64_t* sorted, const int32_t* next_tokens,
                  index_t context, const int64_t* bits, const int64_t* limits,
                  const int64_t* offsets, const float* worth, float own_worth,
                  float neighbor_weight, int64_t* tokens, float* weights) {
#pragma omp parallel num_threads(threads)
  share_blocks(rows * time, [=](index_t first, index_t count) {
    int64_t keys[BLOCK_ROWS];
    index_t own[BLOCK_ROWS], stop[BLOCK_ROWS];
    for (index_t i = 0, at = first; i < count; i++, at++) {
      keys[i] = 0;
      for (index_t age = 0; age < context; age++) {
        const int64_t token = age <= at % time ? ids[at - age] : 0;
        keys[i] = keys[i] << bits[age] | (token & ((int64_t(1) << bits[age]) - 1));
      }
    }
    search(sorted, size, keys, count, own, [](int64_t x, int64_t key) { return x < key; });
    search(sorted, size, keys, count, stop, [](int64_t x, int64_t key) { return x <= key; });
    for (index_t i = 0, at = first; i < count; i++, at++) {
      const float random = uniform[(seeds[at / time] + at % time) & (numbers - 1)];
      own[i] += index_t(random * (stop[i] - own[i]));
      for (const index_t place : {own[i] - neighbors / 2, own[i], own[i] + neighbors / 2}) {
        __builtin_prefetch(sorted + place);
        __builtin_prefetch(next_tokens + place);
      }
    }

    for (index_t i = 0, at = first; i < count; i++, at++) {
      int64_t* token = tokens + at * (1 + neighbors);
      float* weight = weights + at * (1 + neighbors);
      float total = 0;
      for (index_t m = 0; m < neighbors; m++) {
        index_t place = own[i] + offsets[m], shared = 0;
        if (place < 0 || place >= size) place = (place % size + size) % size;
        for (index_t age = 0; age < context; age++)
          shared += (sorted[place] ^ keys[i]) < limits[age];
        token[1 + m] = next_tokens[place];
        total += weight[1 + m] = worth[shared];
      }
      const bool is_scored = labels[at] >= 0;
      const float factor = is_scored ? neighbor_weight / (total + own_worth) : 0;
      for (index_t m = 0; m < neighbors; m++) weight[1 + m] *= factor;
      token[0] = is_scored ? labels[at] : 0;
      weight[0] = is_scored - factor * total;
    }
  });
}

// ---- Each span's `size` candidates, fewer than the vocabulary, in the order of their ids.
// `tokens` and `weights` are [spans, rows, count]. A span's random numbers start at its seed in
// `uniform`, whose length is a power of two. It also writes what the loss needs: the logarithm of
// how many tokens a candidate stands for, and each target's place and corrected weight.

void choose_candidates(int threads, index_t spans, index_t rows, index_t count, index_t vocabulary,
                       index_t size, const int64_t* tokens, const float* weights,
                       const float* prior, const float* uniform, index_t numbers,
                       const int64_t* seeds, int64_t* candidates, float* offsets, int64_t* places,
                       float* corrected) {
  PARALLEL_FOR for (index_t span = 0; span < spans; span++) {
    const index_t begin = span * rows * count, end = begin + rows * count;
    const Buffer<float> mass(vocabulary), priority(vocabulary), stands_for(size + 1);
    const Buffer<int32_t> place_of(vocabulary), order(vocabulary + 1);
    SIMD for (index_t v = 0; v < vocabulary; v++) mass[v] = prior[v] * rows;
    for (index_t at = begin; at < end; at++) mass[tokens[at]] += weights[at];
    for (index_t at = begin; at < end; at += count) mass[tokens[at]] = INFINITY;
    for (index_t v = 0; v < vocabulary;) {
      const index_t from = (seeds[span] + v) & (numbers - 1);
      const index_t run = std::min(vocabulary - v, numbers - from);
      SIMD for (index_t i = 0; i < run; i++)
        priority[v + i] = mass[v + i] / (1 - uniform[from + i]);
      v += run;
    }

    // The first token that is left out sets the threshold. Ties with it fill the last places.
    const float threshold = highest_reached_by(size + 1, priority, vocabulary);
    index_t taken = 0;
    for (index_t v = 0; v < vocabulary; v++) {
      order[taken] = v;
      taken += priority[v] > threshold;
    }
    for (index_t v = 0; taken < size; v++) {
      if (priority[v] == threshold) order[taken++] = v;
    }

    // A token that was not chosen has the place `size`, where it stands for nothing.
    std::fill_n(place_of.data(), vocabulary, size);
    stands_for[size] = 0;
    for (index_t k = 0; k < size; k++) {
      candidates[span * size + k] = order[k];
      place_of[order[k]] = k;
      stands_for[k] = std::max(1.f, threshold / mass[order[k]]);
      offsets[span * size + k] = std::log(stands_for[k]);
    }
    for (index_t at = begin; at < end; at++) {
      const index_t place = place_of[tokens[at]];
      places[at] = place < size ? place : 0;
      corrected[at] = weights[at] * stands_for[place];
    }
  }
}

}  // extern "C"
