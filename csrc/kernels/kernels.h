// What every instruction-set path provides. A kernel runs on one thread and trusts its arguments.
//
// The paths include this file, so it holds plain data alone: of an inline function, the linker
// would keep one copy for everybody, perhaps the one that was compiled for AVX-512.
#pragma once

#include <cstddef>
#include <cstdint>

namespace hpu_runner {

using Index = std::ptrdiff_t;
using Byte = unsigned char;

// How packed weights, or cached keys and values, are held. Each has a traits type in formats/.
enum class Format { kFloat32, kBfloat16, kInt8, kInt4, kNibbles, kCodedFloat32, kCodedBfloat16 };
constexpr int kFormats = 7;

enum class Stored { kFloat32, kBfloat16, kFloat16, kCodes };
enum class Activation { kNone, kSilu, kGelu, kGeluTanh, kRelu, kTanh };

constexpr int kMaxLanes = 16;
constexpr int kMaxTileRows = 12;
constexpr int kMaxStreams = 4;
constexpr Index kBlock = 32;     // inputs; a group that shares a scale is made of these
constexpr Index kSegment = 256;  // keys that share one softmax
constexpr Index kSlice = 128;    // logits that share one maximum

constexpr int kMaxQueries = 96;         // that take a segment of keys in turn while it is at hand
constexpr Index kInt8Bundle = 16;       // positions that an int8 cache stores together
constexpr Index kMaxInt8HeadDim = 512;  // more could overflow a score

// One output's weights, as the checkpoint has them. Null data is a row of zeros.
struct StoredRow {
  const Byte* data;
  Index stride;  // bytes
  Stored type;
  const float* scales;  // of each group, where the row has codes, which are neighbouring bytes
  const int8_t* zero_points;
};

// How a quantized checkpoint's codes become weights: (value - zero point) * scale.
struct Coding {
  Index group;                   // inputs that share a scale
  bool fp8;                      // of codes of one byte: whether their values are not integers
  int8_t levels[4 * kMaxLanes];  // of codes of 4 bits: their 16 values, over and over
};

// One row's place in a tile of activations.
struct TileRow {
  Byte* tile;
  int row, rows;
};

// A weight that its squeezed panel cannot hold. See squeeze.h.
struct Patch {
  uint32_t place;
  uint16_t weight;
};

constexpr uint32_t kEndOfPatches = UINT32_MAX;

// See `specs.ClampedGate`. A limit of 0 stands for none.
struct Clamp {
  float limit, slope;
};

// A weight matrix, cut into panels of two vectors of outputs.
struct Panels {
  Index depth;  // inputs
  Index width;  // outputs
  Index panel_bytes;
  const Byte* data;
  const float* bias;  // two vectors for each panel, or null
  Activation activation;
  bool gated;                  // a panel yields one vector: activation(first) * second
  Clamp clamp;                 // if there is one, it gates in place of that
  const Patch* patches;        // null unless the panels are squeezed
  const Index* first_patches;  // of each panel, and then their number
  const Coding* coding;        // null unless the weights are a checkpoint's codes
  // Weights were divided by this, input by input, and activations are multiplied by it. Or null.
  const float* balance;
};

// Some rows of activations times some panels.
struct Product {
  const Byte* tiles;  // from `pack_row`, end to end
  Index rows;
  Index tile_rows;  // in each tile but the last
  Index first_panel;
  Index panel_step;
  int streams;  // panels, read side by side; streams * tile_rows must fit in a tile
  float* out;   // [rows, width]
  Byte* spare;  // room for one expanded panel
  // Joins the sums before the bias: [rows, width], or if gated, [rows, gate | gated]. Or null.
  const float* addend;
};

struct Norm {
  const float* weight;
  const float* bias;  // or null
  Index width;
  float eps;
  bool centered;
};

// One KV head of one layer. Each block has the head's keys, then its values, or latents alone.
struct HeadCache {
  Byte* data;
  Index block_bytes;  // from one block to the next
  Index block_size;
  Index head_dim;
  Index vector_bytes;   // one key or value, in whole 32-bit words, with any scale
  Index values_offset;  // from a key, or a bundle, to its values; 0 for a latent, which is both
};

// A request's block table, from one of its columns on.
struct Blocks {
  const int32_t* ids;
  Index first_column;
};

struct Query {
  const float* vector;  // [head_dim], already scaled
  float* out;           // [value_dim]
  Index begin, end;     // the keys that it sees; neither is earlier than its predecessor's
  Index position;
  const float* bias;  // at a distance of 0, or null
  const float* sink;  // or null
};

// The keys that a thread will probably read next.
struct Upcoming {
  Byte* data;  // as in `HeadCache`
  Blocks blocks;
  Index begin, end;
};

// Queries that read the same KV head of the same request.
struct QueryRun {
  HeadCache cache;
  Blocks blocks;
  Index value_dim;
  float soft_cap;  // or 0
  Index bias_reach;
  int rows;
  Query queries[kMaxQueries];
  Upcoming upcoming;
  bool prefetched;  // by the run before, as its `upcoming`
};

struct Segments {
  Index first, end;
};

struct Tally {
  Index count;
  double sum;
};

// The kernels of one format of weights.
struct WeightKernels {
  Index (*panel_bytes)(const Panels&);
  Index (*expanded_bytes)(const Panels&);  // of a panel, as `Product::spare` holds it
  void (*pack_panel)(const Panels&, const StoredRow* rows, Byte* panel);
  // Returns the number of patches. Null where panels are not squeezed.
  Index (*squeeze_panel)(const Byte* panel, Index bytes, Byte* to, Patch* patches);
  void (*add_weight_row)(const Panels&, Index row, float* out);  // null for codes

  // Matrix products. Activations are first packed into tiles of a few rows.
  int tile_rows, streams;  // the most
  Index (*tile_row_bytes)(const Panels&);
  void (*pack_row)(const Panels&, const float* x, TileRow);
  void (*multiply)(const Panels&, const Product&);
};

// The kernels of one format of the cache. All are null for a format that only weights can have.
struct CacheKernels {
  Index (*vector_bytes)(Index head_dim);
  void (*write)(const HeadCache&, Index slot, const float* key, const float* value);

  int tile_rows;  // queries that are computed together
  Index (*scratch_bytes)(Index head_dim);
  // `attend` leaves each query's summary of some segments. `conclude` takes those of all, or those
  // of each segment, end to end.
  void (*attend)(const QueryRun&, Segments, Byte* scratch, Byte* summaries);
  void (*conclude)(const QueryRun&, Byte* summaries, Index count);
};

// An adapter's two factors for one projection.
constexpr Index kRankGroup = 4;
struct LowRank {
  Byte* data;
  Index rank, depth, width;
};

// The rows that go through one of them together.
struct LowRankRows {
  static constexpr Index kMost = 16;
  Index count;
  const float* in[kMost];
  float* out[kMost];
};

struct LowRankKernels {
  Index (*bytes)(const LowRank&);
  void (*pack)(const LowRank&, const float* a, const float* b);  // [rank, depth], [rank, width]
  // Outputs `first` up to `end`: whole groups of ranks, or columns from a multiple of 64.
  void (*shrink)(const LowRank&, const LowRankRows&, Index first, Index end);
  void (*expand)(const LowRank&, const LowRankRows&, Index first, Index end);
};

struct Kernels {
  int lanes;
  WeightKernels weights[kFormats];  // by `Format`
  CacheKernels caches[kFormats];
  LowRankKernels low_rank[2];  // for factors in float32, and in bfloat16

  void (*add_shares)(const StoredRow&, Index depth, float* shares);

  // One row at a time. `out` may be an input.
  void (*add_scaled)(const float* x, const float* y, float y_scale, Index n, float* out);
  void (*scale)(const float* x, Index n, float factor, float* out);
  void (*multiply_each)(const float* x, const float* y, Index n, float* out);
  void (*activate_each)(Activation, const float* x, Index n, float* out);
  void (*gate_each)(Clamp, const float* gate, const float* up, Index n, float* out);
  void (*normalize)(const Norm&, const float* x, float* out);
  void (*rotate)(float* x, const float* cos, const float* sin, Index pairs, bool interleaved);

  // Attention.
  Index (*summary_bytes)(Index value_dim);  // of one query

  // Sampling. Outputs have room for one vector more than they get.
  bool (*slice_maxima)(const float* x, Index n, float* maxima);  // false on NaN or +inf
  void (*exponentiate)(const float* x, Index n, float largest, float temperature, float* out);
  Tally (*tally_above)(const float* x, Index n, float floor);
  Index (*keep_between)(const float* x, Index n, float low, float high, float* out);  // exclusive
};

}  // namespace hpu_runner
