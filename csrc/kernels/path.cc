// Compiled once for each instruction set. The table, named by PATH, is its only external symbol.
#include "kernels/attention.h"
#include "kernels/caches/floats.h"
#include "kernels/caches/int8.h"
#include "kernels/formats/bfloat16.h"
#include "kernels/formats/coded.h"
#include "kernels/formats/float32.h"
#include "kernels/formats/int4.h"
#include "kernels/formats/int8.h"
#include "kernels/formats/nibbles.h"
#include "kernels/low_rank.h"
#include "kernels/matmul.h"
#include "kernels/rows.h"
#include "kernels/sampling.h"

namespace hpu_runner::paths {
namespace {

template <class F>
constexpr WeightKernels kWeights = {
    .panel_bytes = F::panel_bytes,
    .expanded_bytes = F::Expanded::panel_bytes,
    .pack_panel = F::pack_panel,
    .squeeze_panel = F::squeeze_panel,
    .add_weight_row = F::add_weight_row,
    .tile_rows = F::kTileRows,
    .streams = F::kStreams,
    .tile_row_bytes = F::tile_row_bytes,
    .pack_row = F::pack_row,
    .multiply = multiply<F>,
};

template <class Reader>
constexpr CacheKernels kCache = {
    .vector_bytes = Reader::vector_bytes,
    .write = Reader::write,
    .tile_rows = Reader::kTileRows,
    .scratch_bytes = Reader::scratch_bytes,
    .attend = attend<Reader>,
    .conclude = conclude<Reader>,
};

}  // namespace

extern constinit const Kernels PATH = {
    .lanes = kLanes,
    .weights = {kWeights<Float32>, kWeights<Bfloat16>, kWeights<Int8>, kWeights<Int4>,
                kWeights<Nibbles>, kWeights<Coded<Float32>>, kWeights<CodedBfloat16>},
    .caches = {kCache<FloatReader<Float32>>, kCache<FloatReader<Bfloat16>>, kCache<Int8Reader>},
    .low_rank = {kLowRank<false>, kLowRank<true>},
    .add_shares = add_shares,
    .add_scaled = add_scaled,
    .scale = scale,
    .multiply_each = multiply_each,
    .activate_each = activate_each,
    .gate_each = gate_each,
    .normalize = normalize,
    .rotate = rotate,
    .summary_bytes = summary_bytes,
    .slice_maxima = slice_maxima,
    .exponentiate = exponentiate,
    .tally_above = tally_above,
    .keep_between = keep_between,
};

}  // namespace hpu_runner::paths
