// Matrix products on AMX. layout.h needs no change for it: a chunk of a tile is rows of 64 bytes,
// and a chunk of a panel is two registers of 16 steps, side by side.
//
// An output depends on its own row and column alone, and adds its chunks in order, so its bits are
// the same in any batch. Sums of bytes are exact, and so have the bits of the vector kernels too.
#pragma once

#if defined(HPU_RUNNER_EMULATE_AMX)
#include "kernels/amx/emulation.h"
#else
#include "kernels/amx/instructions.h"
#endif

#include "kernels/formats/bfloat16.h"
#include "kernels/formats/int8.h"
#include "kernels/matmul.h"

namespace hpu_runner {
namespace {

static_assert(kChunkBytes == kRegisterRowBytes && kChunkSteps == kRegisterRows);
static_assert(kBfloat16Dots && kOffsetWeights && kVectorBytes == kRegisterRowBytes);

constexpr int kAmxTileRows = 2 * kRegisterRows;

// The upper 16 rows of a tile and the lower ones, times a panel's first and second vector.
enum { kUpperFirst, kUpperSecond, kLowerFirst, kLowerSecond, kUpper, kLower, kFirst, kSecond };

inline void configure(int rows) {
  TileConfig config;
  const auto set = [&](int count, auto... numbers) {
    ((config.rows[numbers] = count, config.row_bytes[numbers] = kRegisterRowBytes), ...);
  };
  set(kChunkSteps, kFirst, kSecond);
  set(min(rows, kRegisterRows), kUpper, kUpperFirst, kUpperSecond);
  if (rows > kRegisterRows) set(rows - kRegisterRows, kLower, kLowerFirst, kLowerSecond);
  ldtilecfg(config);
}

template <class F, int kSums, int kA, int kB>
INLINE void add_chunk() {
  if constexpr (std::is_same_v<F, Int8>) tdpbsud<kSums, kA, kB>();
  else tdpbf16ps<kSums, kA, kB>();
}

// Stores the sums of the sweep's next chunks, as [row] pairs of vectors, and moves it past them.
template <class F>
void sum_chunks(Sweep& sweep, Index chunks, int rows, Pair* sums) {
  const bool lower = rows > kRegisterRows;
  tilezero<kUpperFirst>(), tilezero<kUpperSecond>();
  if (lower) tilezero<kLowerFirst>(), tilezero<kLowerSecond>();
  const Byte *x = sweep.tile, *weights = sweep.panel;
  const Index share = kChunkSteps * sweep.ahead_step;
  Index ahead = sweep.ahead;
  for (Index chunk = 0; chunk < chunks; ++chunk) {
    tileloadd<kUpper>(x, kChunkBytes);
    tileloadd<kFirst>(weights, F::kStepBytes);
    add_chunk<F, kUpperFirst, kUpper, kFirst>();
    tileloadd<kSecond>(weights + kVectorBytes, F::kStepBytes);
    add_chunk<F, kUpperSecond, kUpper, kSecond>();
    if (lower) {
      tileloadd<kLower>(x + kRegisterRows * kChunkBytes, kChunkBytes);
      add_chunk<F, kLowerFirst, kLower, kFirst>();
      add_chunk<F, kLowerSecond, kLower, kSecond>();
    }
    for (Index line = 0; line < share; line += 64) prefetch(nullptr, ahead + line);
    x += rows * kChunkBytes, weights += kChunkSteps * F::kStepBytes, ahead += share;
  }
  sweep.tile = x, sweep.panel = weights, sweep.ahead = ahead;
  tilestored<kUpperFirst>(&sums->first, sizeof(Pair));
  tilestored<kUpperSecond>(&sums->second, sizeof(Pair));
  if (lower) {
    tilestored<kLowerFirst>(&sums[kRegisterRows].first, sizeof(Pair));
    tilestored<kLowerSecond>(&sums[kRegisterRows].second, sizeof(Pair));
  }
}

// Scales each group's sums just as `sweep_integers` does.
inline void sum_groups(Sweep sweep, int rows, Pair* sums) {
  auto* groups =
      reinterpret_cast<const GroupScale*>(sweep.tile + sweep.chunks * rows * kChunkBytes);
  for (int r = 0; r < rows; ++r) sums[r] = Pair{};
  for (Index left = sweep.chunks; left > 0; left -= kGroup / kRun, groups += rows) {
    const Pair scales = load_pair(sweep.panel);
    sweep.panel += sizeof scales;
    Pair dots[kAmxTileRows];
    sum_chunks<Int8>(sweep, min(left, kGroup / kRun), rows, dots);
    for (int r = 0; r < rows; ++r) {
      const auto add = [&](Floats& total, Floats bits, Floats scale) {
        total = fma(to_floats(Ints(bits) + groups[r].offset), scale * groups[r].scale, total);
      };
      add(sums[r].first, dots[r].first, scales.first);
      add(sums[r].second, dots[r].second, scales.second);
    }
  }
}

// And as `sweep_codes` does.
inline void sum_coded_groups(Sweep sweep, Index group, int rows, Pair* sums) {
  const Index group_chunks = group / (kChunkSteps * Bfloat16::kStepInputs);
  for (int r = 0; r < rows; ++r) sums[r] = Pair{};
  for (Index left = sweep.chunks; left > 0; left -= group_chunks) {
    const Pair scales = load_pair(sweep.panel);
    sweep.panel += sizeof scales;
    Pair dots[kAmxTileRows];
    sum_chunks<Bfloat16>(sweep, min(left, group_chunks), rows, dots);
    for (int r = 0; r < rows; ++r) {
      sums[r].first = fma(dots[r].first, scales.first, sums[r].first);
      sums[r].second = fma(dots[r].second, scales.second, sums[r].second);
    }
  }
}

// A panel as the registers take it. A narrow format's own inner loop expands it, on one idle row.
template <class F>
const Byte* expanded_panel(const Panels& weights, Index panel, const Product& product) {
  const Byte* packed = weights.data + panel * weights.panel_bytes;
  if constexpr (std::is_same_v<F, typename F::Expanded>) return packed;
  Pair unused;
  F::template sweep<1, 1>({.tile = product.tiles,
                           .panel = packed,
                           .chunks = count_chunks<F>(weights.depth),
                           .ahead = 4096,
                           .ahead_step = F::kStepBytes,
                           .keep = product.spare,
                           .coding = weights.coding},
                          &unused);
  return product.spare;
}

// As `multiply`, for panels that are not squeezed. It leaves the registers released.
template <class F>
void multiply_on_amx(const Panels& weights, const Product& product) {
  using Wide = typename F::Expanded;
  const Index tiles = ceil_div(product.rows, product.tile_rows);
  int configured_rows = 0;
  for (int stream = 0; stream < product.streams; ++stream) {
    const Index panel = product.first_panel + stream * product.panel_step;
    const Index address = intptr_t(weights.data) + panel * weights.panel_bytes;
    const bool in_place = tiles == 1 && std::is_same_v<F, Wide>;
    const Byte* expanded = expanded_panel<F>(weights, panel, product);
    for (Index tile = 0, row = 0; tile < tiles; ++tile, row += product.tile_rows) {
      const int rows = min(product.tile_rows, product.rows - row);
      if (rows != configured_rows) configure(configured_rows = rows);
      // Here `ahead` is an address: a little further on, or this tile's share of the next panel.
      Sweep sweep = {
          .tile = product.tiles + row * F::tile_row_bytes(weights),
          .panel = expanded,
          .chunks = count_chunks<F>(weights.depth),
          .ahead = address + (in_place ? 4096 : weights.panel_bytes * (tiles + tile) / tiles),
          .ahead_step = ceil_div(F::kStepBytes, tiles),
      };
      float* out = product.out + row * weights.width;
      prefetch_outputs(weights, panel, rows, out);
      Pair sums[kAmxTileRows];
      if constexpr (std::is_same_v<Wide, Int8>) sum_groups(sweep, rows, sums);
      else if (weights.coding) sum_coded_groups(sweep, weights.coding->group, rows, sums);
      else sum_chunks<Bfloat16>(sweep, sweep.chunks, rows, sums);
      const float* addend = product.addend;
      if (addend) addend += row * weights.width << weights.gated;
      finish(weights, panel, sums, rows, addend, out);
    }
  }
  tilerelease();
}

}  // namespace
}  // namespace hpu_runner
