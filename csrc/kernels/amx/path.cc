// The AMX path, which borrows all but its products. Compiled for the CPU, and again for emulation.
#include "kernels/amx/products.h"
#include "kernels/formats/coded.h"
#include "kernels/formats/int4.h"

namespace hpu_runner::paths {

extern const Kernels avx512_vnni, avx512_bf16;

namespace {

// A few rows wait for memory, and the vector kernels expand weights as they read them.
template <class F, Format kFormat>
void multiply_bytes(const Panels& weights, const Product& product) {
  const WeightKernels& vectors = avx512_vnni.weights[int(kFormat)];
  if (product.rows * kMaxStreams <= vectors.tile_rows) vectors.multiply(weights, product);
  else multiply_on_amx<F>(weights, product);
}

Kernels assemble() {
  Kernels kernels = avx512_vnni;  // whose attention suits Intel's cores
  const auto replace = [&](Format format, auto multiply) {
    WeightKernels& own = kernels.weights[int(format)] = avx512_bf16.weights[int(format)];
    own.squeeze_panel = nullptr, own.tile_rows = kAmxTileRows, own.multiply = multiply;
  };
  replace(Format::kBfloat16, multiply_on_amx<Bfloat16>);
  replace(Format::kCodedBfloat16, multiply_on_amx<CodedBfloat16>);
  replace(Format::kInt8, multiply_bytes<Int8, Format::kInt8>);
  replace(Format::kInt4, multiply_bytes<Int4, Format::kInt4>);
  return kernels;
}

}  // namespace

// Null if the system does not let this process use AMX.
const Kernels* PATH() {
  static const Kernels kernels = assemble();
  return call_arch_prctl(kRequestPermission, kTileData) == 0 ? &kernels : nullptr;
}

}  // namespace hpu_runner::paths
