// How the threads share out matrix products: first the rows to pack, then the sums.
#include "ops/linear.h"
#include "runtime/paths.h"

namespace hpu_runner {
namespace {

// Activations that a thread keeps in its second-level cache while the weights pass by.
constexpr Index kBandBytes = 256 << 10;

constexpr Index kTasksPerThread = 4;  // with fewer, rows are cut into more bands

// Memory delivers more to a core that reads several panels at once, if the tasks still come even.
int choose_streams(Index panels, Index uses, int most, int threads) {
  const auto longest_share = [&](int streams) {
    return ceil_div(uses * ceil_div(panels, streams), threads) * streams;
  };
  int streams = most;
  while (streams > 1 && 16 * longest_share(streams) > 17 * longest_share(1)) --streams;
  return streams;
}

}  // namespace

// A task is a band of tiles times a column of a few panels. Those lie far apart, so that each of
// its streams carries on where that of the task before it left off.
struct Linear::Split {
  Index tile_rows, tiles, bands, columns;

  // Among those of all the products of a job.
  const Use* use;
  Index first_row, first_byte, first_task;
};

Linear::Split Linear::split(Index rows, Index uses) const {
  const int threads = machine->pool.size(), most_rows = kernels_.tile_rows;
  const Index tile_rows = ceil_div(rows, ceil_div(rows, most_rows));
  const Index tiles = ceil_div(rows, tile_rows);
  const int useful = panels_.patches && is_amd() ? 2 : kernels_.streams;  // more were slower on Zen
  const int most_streams = std::min<int>(useful, most_rows / tile_rows);
  const Index columns =
      ceil_div(panel_count_, choose_streams(panel_count_, uses, most_streams, threads));

  const Index tile_bytes = tile_rows * kernels_.tile_row_bytes(panels_);
  Index bands = ceil_div(tiles, std::max<Index>(4, kBandBytes / tile_bytes));
  if (tiles >= 8 * threads) bands = ceil_div(bands, threads) * threads;  // each keeps to its rows
  // Each band reads the weights again, which a single tile does not repay.
  bands = std::max(bands, std::min(ceil_div(kTasksPerThread * threads, uses * columns), tiles / 2));
  return {tile_rows, tiles, bands, columns};
}

void Linear::apply_all(std::span<const Use> uses) {
  Machine& machine = *uses[0].linear->machine;
  std::vector<Split> splits;
  Index rows = 0, bytes = 0, tasks = 0, spare_bytes = 0;
  for (const Use& use : uses) {
    const Linear& linear = *use.linear;
    Split& split = splits.emplace_back(linear.split(use.out.rows, uses.size()));
    split.use = &use, split.first_row = rows, split.first_byte = bytes, split.first_task = tasks;
    rows += use.out.rows, tasks += split.bands * split.columns;
    bytes += use.out.rows * linear.kernels_.tile_row_bytes(linear.panels_);
    spare_bytes = std::max(spare_bytes, linear.kernels_.expanded_bytes(linear.panels_));
  }
  const auto find = [&](Index number, Index Split::* first) -> const Split& {
    return std::ranges::upper_bound(splits, number, {}, first)[-1];
  };

  Byte* packed = machine.tiles.get<Byte>(bytes);
  machine.for_rows(rows, uses[0].linear->depth_, [&](Index row) {
    const Split& split = find(row, &Split::first_row);
    const auto& [linear, x, out, picked, added] = *split.use;
    const Index r = row - split.first_row;
    linear->pack_row(x[picked ? picked[r] : r], r, out.rows, split.tile_rows,
                     packed + split.first_byte);
  });

  Byte* spare = machine.per_thread.get<Byte>(machine.pool.size() * spare_bytes);
  const auto product_of = [&](Index task, int thread) {
    const Split& split = find(task, &Split::first_task);
    const auto& [linear, x, out, picked, added] = *split.use;
    const Index band = (task - split.first_task) / split.columns;
    const Index panel = (task - split.first_task) % split.columns;
    const auto start = [&](Index b) { return b * split.tiles / split.bands * split.tile_rows; };
    const Index first = start(band), row_bytes = linear->kernels_.tile_row_bytes(linear->panels_);
    return std::pair(linear,
                     Product{.tiles = packed + split.first_byte + first * row_bytes,
                             .rows = std::min(start(band + 1), out.rows) - first,
                             .tile_rows = split.tile_rows,
                             .first_panel = panel,
                             .panel_step = split.columns,
                             .streams = int(ceil_div(linear->panel_count_ - panel, split.columns)),
                             .out = out[first],
                             .spare = spare + thread * spare_bytes,
                             .addend = added ? added + first * linear->sums() : nullptr});
  };
  machine.pool.run(
      tasks,
      [&](Index task, int thread) {
        const auto [linear, product] = product_of(task, thread);
        linear->kernels_.multiply(linear->panels_, product);
      },
      [&](Index task) {
        const auto [linear, product] = product_of(task, 0);
        const Index weights = product.streams * 2 * machine.kernels.lanes * linear->depth_;
        return weights * (product.rows + kReadCost);
      });
}

}  // namespace hpu_runner
