// instructions.h in software, after Intel's manual. What would fault on a CPU aborts here.
#pragma once

#include <cstdio>
#include <cstdlib>

#include "kernels/amx/config.h"
#include "kernels/lanes.h"

namespace hpu_runner {
namespace {

static_assert(kVectorBytes == kRegisterRowBytes);

bool permitted = false;  // for the whole process
thread_local TileConfig configured = {.palette = 0};
thread_local Words registers[kTileRegisters][kRegisterRows];

void fault_unless(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "a tile instruction would fault: %s\n", what);
  std::abort();
}

Words* use_register(int number) {
  fault_unless(__atomic_load_n(&permitted, __ATOMIC_RELAXED), "the process has no permission");
  fault_unless(configured.palette && number < kTileRegisters && configured.rows[number],
               "a register is not configured");
  fault_unless(configured.row_bytes[number] % 4 == 0, "a row is not of whole words");
  return registers[number];
}

long call_arch_prctl(int code, long argument) {
  if (code != 0x1023 || argument != 18) return -1;
  __atomic_store_n(&permitted, true, __ATOMIC_RELAXED);
  return 0;
}

// It reads the bytes at the manual's offsets, whatever `TileConfig` says.
void ldtilecfg(const TileConfig& config) {
  const Byte* bytes = reinterpret_cast<const Byte*>(&config);
  fault_unless(bytes[0] == 1, "the palette is not 1");
  for (int i = 1; i < 64; ++i) {
    const bool is_size = (16 <= i && i < 32) || (48 <= i && i < 56);
    fault_unless(is_size || bytes[i] == 0, "a reserved byte or the start row is set");
  }
  configured = {};
  for (int i = 0; i < 8; ++i) {
    const int row_bytes = configured.row_bytes[i] = load<uint16_t>(bytes + 16 + 2 * i);
    const int rows = configured.rows[i] = bytes[48 + i];
    fault_unless(row_bytes <= 64 && rows <= 16 && !row_bytes == !rows, "a size is out of range");
  }
  std::memset(registers, 0, sizeof registers);
}

void tilerelease() { configured = {.palette = 0}; }

template <int kTo>
void tilezero() {
  std::memset(use_register(kTo), 0, sizeof registers[kTo]);
}

template <int kTo>
void tileloadd(const void* from, Index stride) {
  tilezero<kTo>();
  for (int row = 0; row < configured.rows[kTo]; ++row) {
    std::memcpy(registers[kTo] + row, static_cast<const Byte*>(from) + row * stride,
                configured.row_bytes[kTo]);
  }
}

template <int kFrom>
void tilestored(void* to, Index stride) {
  const Words* rows = use_register(kFrom);
  for (int row = 0; row < configured.rows[kFrom]; ++row) {
    std::memcpy(static_cast<Byte*>(to) + row * stride, rows + row, configured.row_bytes[kFrom]);
  }
}

// Sets each row of the sums to add(that row, the same row of A, B, the rows of B).
KERNEL void multiply_registers(int sums, int a, int b,
                               Words (*add)(Words, Words, const Words*, int)) {
  Words *to = use_register(sums), *left = use_register(a), *right = use_register(b);
  const TileConfig& sizes = configured;
  fault_unless(sums != a && sums != b && a != b, "a register is named twice");
  fault_unless(sizes.rows[sums] == sizes.rows[a] && sizes.row_bytes[a] == 4 * sizes.rows[b] &&
                   sizes.row_bytes[sums] == sizes.row_bytes[b],
               "the registers' sizes do not fit each other");
  for (int row = 0; row < sizes.rows[sums]; ++row) {
    to[row] = add(to[row], left[row], right, sizes.rows[b]);
  }
}

// Even and odd terms have sums of their own, and subnormal numbers count as zero throughout.
Words add_bfloat16_row(Words sums, Words a, const Words* b, int depth) {
  const auto flush = [](auto x) {
    return Floats((Words(x) & 0x7f800000) == 0 ? Words(x) & 0x80000000 : Words(x));
  };
  const Floats a_even = flush(a << 16), a_odd = flush(a & 0xffff0000);
  Floats even = {}, odd = {};
  for (int k = 0; k < depth; ++k) {
    even = flush(fma(splat(a_even[k]), flush(b[k] << 16), even));
    odd = flush(fma(splat(a_odd[k]), flush(b[k] & 0xffff0000), odd));
  }
  return Words(flush(flush(sums) + flush(even + odd)));
}

Words add_byte_row(Words sums, Words a, const Words* b, int depth) {
  for (int k = 0; k < depth; ++k) {
    UNROLL for (int shift = 0; shift < 32; shift += 8) {
      sums += (b[k] >> shift & 0xff) * uint32_t(int8_t(a[k] >> shift));
    }
  }
  return sums;
}

template <int kSums, int kA, int kB>
void tdpbf16ps() {
  multiply_registers(kSums, kA, kB, add_bfloat16_row);
}

template <int kSums, int kA, int kB>
void tdpbsud() {
  multiply_registers(kSums, kA, kB, add_byte_row);
}

}  // namespace
}  // namespace hpu_runner
