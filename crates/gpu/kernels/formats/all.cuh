// One format for each block type, named as its variant of BlockType.
#pragma once
#include "formats/blocks32.cuh"
#include "formats/coded.cuh"
#include "formats/floats.cuh"
#include "formats/k_quants.cuh"
#include "formats/small_k_quants.cuh"
#include "formats/uneven.cuh"
#include "codebooks.h"
