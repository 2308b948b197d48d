// Chooses what the code that all targets share is compiled over: a CPU's vectors, or the threads of
// a GPU's block, each of which is a vector of one lane. Both headers define the same names.
#pragma once

#ifdef FORERUN_GPU
#include "gpu/lanes.h"
#else
#include "simd/vector.h"
#endif
