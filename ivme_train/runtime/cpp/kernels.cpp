// A training step's arithmetic on a CPU. runtime/kernels.py builds this file, and training/fused/
// says what each function computes. Every one has a counterpart in PyTorch.
//
// Arrays are contiguous unless they come with strides. `real` is the precision of the products'
// inputs, and all sums are in float. No result depends on the number of threads.

#include "adamw.h"
#include "branch.h"
#include "losses.h"
#include "muon.h"
#include "sampling.h"
