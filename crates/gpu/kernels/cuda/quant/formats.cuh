// One format for each block type, named as its variant of BlockType.
#pragma once
#include "quant/blocks32.cuh"
#include "quant/codebook.cuh"
#include "quant/floats.cuh"
#include "quant/k_quants.cuh"
#include "quant/small_k_quants.cuh"
#include "quant/nonlinear.cuh"
#include "codebooks.h"
