// What Intel's manual and Linux fix about AMX.
#pragma once

#include "kernels/kernels.h"

namespace hpu_runner {
namespace {

// Palette 1 has eight registers, each of up to 16 rows of 64 bytes. The manual calls them tiles.
constexpr int kTileRegisters = 8, kRegisterRows = 16, kRegisterRowBytes = 64;

// The operand of `ldtilecfg`. A register that is not in use has no rows and no bytes.
struct alignas(64) TileConfig {
  uint8_t palette = 1, start_row = 0, reserved[14] = {};
  uint16_t row_bytes[16] = {};
  uint8_t rows[16] = {};
};
static_assert(sizeof(TileConfig) == 64);

// A process must call arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) before it uses a
// register.
constexpr int kRequestPermission = 0x1023, kTileData = 18;

}  // namespace
}  // namespace hpu_runner
