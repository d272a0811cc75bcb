// Compiled once for each instruction set. The table, named by PATH, is its only external symbol.
#include "kernels/attention.h"
#include "kernels/matmul.h"
#include "kernels/rows.h"
#include "kernels/sampling.h"
#include "kernels/weights.h"

namespace hpu_runner::paths {

extern constinit const Kernels PATH = {
    .lanes = kLanes,
    .panel_bytes = panel_bytes,
    .pack_panel = pack_panel,
    .squeeze_panel = kSqueezes ? squeeze_panel : nullptr,
    .add_weight_row = add_weight_row,
    .tile_rows = tile_rows,
    .tile_row_bytes = tile_row_bytes,
    .pack_tile = pack_tile,
    .multiply = multiply,
    .add_scaled = add_scaled,
    .scale = scale,
    .normalize = normalize,
    .rotate = rotate,
    .write_cache = write_cache,
    .attention_scratch_bytes = attention_scratch_bytes,
    .summary_bytes = summary_bytes,
    .attend = attend<>,
    .conclude = conclude,
    .strip_maxima = strip_maxima,
    .exponentiate = exponentiate,
    .tally_above = tally_above,
    .keep_between = keep_between,
};

}  // namespace hpu_runner::paths
