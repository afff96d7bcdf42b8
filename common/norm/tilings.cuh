// The tilings that the norms are compiled for, as <slots, register limit, limit on sm_12x>.
//
// A limit decides how many threads share a multiprocessor, and no block can be larger than that:
//
//   registers    40    48    56    64   72   80   96  128  168  255
//   threads    1536  1280  1152  1024  896  768  640  512  384  256
//
// The first limit is the fastest that was measured on an H100 and an H200, and is the program's own
// where none is given. The second leaves so much room that nvcc 13.0 spills nothing for a GB10. Its
// speed has not been measured, but a GB10 needs far fewer threads to keep its memory busy.
#pragma once

#include <type_traits>

#include "common/engine/launch.cuh"

namespace normkern {

// A LayerNorm also holds a mean and a bias.
template <class Statistics, class ForRmsNorm, class ForLayerNorm>
using Either = std::conditional_t<Statistics::kUsuallyBiased, ForLayerNorm, ForRmsNorm>;

// Aligned 16-bit rows.

// A row of up to 512 lies in one warp, whose sum needs no barrier.
using Narrow = Lanes<2>;
// Widths such as 384 and 768 fill three slots, and would leave a quarter of two or four empty.
using NarrowInThirds = Lanes<3>;
// With few rows the time is that of one thread, so each should have little to do.
template <class Statistics>
using Medium = Either<Statistics, Warps<2, 40>, Warps<2, 64>>;
// With many rows, 64 bytes in flight for each thread keep DRAM busy.
template <class Statistics>
using Wide = Either<Statistics, Warps<4, 64>, Warps<4, 72, 80>>;
// Parameters in fp32 are twice as large.
template <class Statistics>
using WidePromoted = Either<Statistics, Warps<4, 64>, Warps<4, 64, 96>>;
// The residual is loaded along with the input.
using WideAdded = Warps<4, 72>;

// Ragged 16-bit rows, whose chunks are put together from words.

// For rows of up to 128. Four slots would leave them four lanes, and spread each load over twice
// the cache lines.
template <class Statistics>
using RaggedNarrow = Either<Statistics, Lanes<2, 48>, Lanes<2, 64>>;
// Finding a row's alignment costs each thread the same, so more slots share that cost.
using RaggedMedium = Lanes<4, 72, 96>;
template <class Statistics>
using RaggedWide = Either<Statistics, Warps<4, 72, 96>, Warps<4, 72>>;

// Aligned fp32 rows, whose chunks are twice as large, so that half the slots do the same.

using Fp32Narrow = Flexible<1>;
using Fp32Wide = Warps<2>;

// Quantised 16-bit rows, which have the fewest bytes to hide their arithmetic behind.

// A row of up to 1536 stays in one warp, so that neither its sum nor its maximum takes a barrier.
template <class Statistics>
using QuantizedNarrow = Either<Statistics, Lanes<6, 80, 128>, Lanes<6, 128>>;
// Arithmetic is the limit, and more warps hide more of it. Parameters in fp32 are read as they
// are needed and not held, which leaves room for more.
template <class Statistics, class Parameter>
using QuantizedWide =
    Either<Statistics, Warps<4, kIs16Bit<Parameter> ? 56 : 40, 64>, Warps<4, 72, 96>>;

// Aligned rows that are too wide to keep. A tile's sum takes a barrier, so the tiles are long.
template <class T>
using Endless = Warps<kFullSlots<T>, 64, 128>;

// The backward pass, which holds the sums for weight and bias throughout.

// Four slots take every register that a thread can have.
using BackwardNarrow = Lanes<4, 255>;
using BackwardWide = Warps<4, 255>;
// With two, fewer registers let more warps hide the arithmetic.
using BackwardLean = Flexible<2, 168>;
// A gate would spill there, and RMSNorm of fp32 rows has too little arithmetic to gain.
using BackwardRoomy = Flexible<2, 255>;
// For ragged rows and those that are measured first. It does not load ahead, and needs more warps.
template <class Statistics>
using BackwardGeneral = Either<Statistics, Flexible<2, 128>, Flexible<2, 128, 168>>;
// With two slots, a gate would spill here too.
using BackwardGated = Flexible<1, 128>;

// One kernel for all widths, where a call is too rare for several to repay their compile time.
using AnyWidth = Flexible<2, 64>;
// The same for fp32 rows, a mixture of dtypes or ragged rows, which take more registers.
using AnyWidthRoomy = Flexible<2, 64, 72>;

}  // namespace normkern
