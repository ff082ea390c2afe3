// wgmma and mma.sync, summed in plain fp32. The layouts are those of the PTX manual.
#include <bit>
#include <cmath>
#include <cstring>

#include "machine.h"

namespace hopkern::emulator {
namespace {

constexpr int kRows = 16;  // of one warp
constexpr int kMaxColumns = 256;
constexpr int kMaxDepth = 32;

using Left = std::array<std::array<float, kMaxDepth>, kRows>;
using Right = std::array<std::array<float, kMaxColumns>, kMaxDepth>;

int element_bytes(Format format) {
  if (format == Format::kTensorFloat) return 4;
  return format == Format::kFloat8 ? 1 : 2;
}

// Moves exponent and mantissa to fp32's places, and corrects the bias by a product.
float widen(uint32_t sign, uint32_t magnitude, float bias) {
  return std::bit_cast<float>(std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) * bias) |
                              sign << 31);
}

float decode(Format format, const void* element) {
  uint32_t bits = 0;
  switch (format) {
    case Format::kBFloat16:
      std::memcpy(&bits, element, 2);
      return std::bit_cast<float>(bits << 16);
    case Format::kHalf:
      std::memcpy(&bits, element, 2);
      if ((bits & 0x7c00) == 0x7c00)
        return widen(bits >> 15, (bits << 13 & 0x7fffff) | 0x7f800000, 1);
      return widen(bits >> 15, (bits & 0x7fff) << 13, 0x1p112F);
    case Format::kFloat8:
      std::memcpy(&bits, element, 1);
      return (bits & 0x7f) == 0x7f ? NAN : widen(bits >> 7, (bits & 0x7f) << 20, 0x1p120F);
    default:
      std::memcpy(&bits, element, 4);
      return std::bit_cast<float>(bits & 0xffffe000);
  }
}

// Calls put(index along M or N, index along K, value) for `count` rows of an operand in shared
// memory.
template <class Put>
void read_operand(Format format, uint64_t descriptor, bool transposed, int first, int count,
                  Put put) {
  const uint32_t start = (descriptor & 0x3fff) * 16;
  const uint32_t leading = (descriptor >> 16 & 0x3fff) * 16;
  const uint32_t stride = (descriptor >> 32 & 0x3fff) * 16;
  if (descriptor >> 62 == 0) {
    if (transposed) crash("the emulator transposes only swizzled wgmma operands");
    const int size = element_bytes(format);
    for (int row = first; row < first + count; ++row) {
      for (int byte = 0; byte < 32; byte += size) {
        const uint32_t address =
            start + row / 8 * stride + row % 8 * 16 + byte / 16 * leading + byte % 16;
        put(row - first, byte / size, decode(format, shared_at(cluster_rank(), address, size)));
      }
    }
    return;
  }
  const uint32_t width = 256 >> (descriptor >> 62);
  const int size = element_bytes(format);
  const int piece = 16 / size;
  for (int row = 0; row < count; row += transposed ? piece : 1) {
    for (int k = 0; k < 2 * piece; k += transposed ? 1 : piece) {
      const uint32_t index = first + row;
      const uint32_t offset = transposed ? index * size / width * leading + index * size % width +
                                               k / 8 * stride + k % 8 * width
                                         : index / 8 * stride + index % 8 * width + k * size;
      const unsigned char* bytes = shared_at(cluster_rank(), swizzled(start + offset, width), 16);
      for (int i = 0; i < piece; ++i, bytes += size) {
        put(transposed ? row + i : row, transposed ? k : k + i, decode(format, bytes));
      }
    }
  }
}

// Calls put(row, k, value) for one lane's register, which holds part of the `half`-th 16 bytes of
// K.
template <class Put>
void read_register(Format format, const uint32_t& value, int lane, int half, Put put) {
  const int size = element_bytes(format);
  for (int byte = 0; byte < 4; byte += size) {
    put(lane / 4, (half * 16 + lane % 4 * 4 + byte) / size,
        decode(format, reinterpret_cast<const unsigned char*>(&value) + byte));
  }
}

void read_left(Left& a, Format format, const uint32_t* registers, int lane) {
  for (int i = 0; i < 4; ++i) {
    read_register(format, registers[i], lane, i / 2,
                  [&](int row, int k, float value) { a[row + i % 2 * 8][k] = value; });
  }
}

// `accumulators(lane)` is that lane's part of d.
template <class Accumulators>
void multiply(const Left& a, const Right& b, Format format, int columns, bool accumulate,
              Accumulators accumulators) {
  for (int row = 0; row < kRows; ++row) {
    std::array<float, kMaxColumns> sums{};
    for (int k = 0; k < 32 / element_bytes(format); ++k) {
      for (int column = 0; column < columns; ++column) sums[column] += a[row][k] * b[k][column];
    }
    for (int quad = 0; quad < 4; ++quad) {
      float* d = accumulators(row % 8 * 4 + quad);
      for (int i = 0; i < columns / 4; ++i) {
        const int index = i / 2 * 4 + row / 8 * 2 + i % 2;
        d[index] = sums[i / 2 * 8 + quad * 2 + i % 2] + (accumulate ? d[index] : 0);
      }
    }
  }
}

void run_products(void* const* payloads) {
  const auto products = [&](int lane) -> auto& {
    return *static_cast<std::vector<Product>*>(payloads[lane]);
  };
  static Left a;
  static Right b;
  for (size_t i = 0; i < products(0).size(); ++i) {
    const Product& product = products(0)[i];
    for (int lane = 0; lane < kLanes; ++lane) {
      const Product& own = products(lane).at(i);
      if (own.a != product.a || own.b != product.b) crash("lanes differ in a wgmma descriptor");
      if (own.a_in_registers) read_left(a, own.format, own.registers.data(), lane);
    }
    if (!product.a_in_registers) {
      const int first = static_cast<int>(threadIdx.x % 128 / kLanes) * kRows;
      read_operand(product.format, product.a, product.transpose_a, first, kRows,
                   [](int row, int k, float value) { a[row][k] = value; });
    }
    read_operand(product.format, product.b, product.transpose_b, 0, product.columns,
                 [](int column, int k, float value) { b[k][column] = value; });
    multiply(a, b, product.format, product.columns, product.accumulate,
             [&](int lane) { return products(lane)[i].d; });
  }
}

struct WarpProduct {
  Format format;
  float* d;
  const uint32_t* a;
  const uint32_t* b;
};

void run_warp_product(void* const* payloads) {
  const auto product = [&](int lane) { return *static_cast<WarpProduct*>(payloads[lane]); };
  static Left a;
  static Right b;
  const Format format = product(0).format;
  for (int lane = 0; lane < kLanes; ++lane) {
    read_left(a, format, product(lane).a, lane);
    for (int half = 0; half < 2; ++half) {
      read_register(format, product(lane).b[half], lane, half,
                    [](int column, int k, float value) { b[k][column] = value; });
    }
  }
  multiply(a, b, format, 8, true, [&](int lane) { return product(lane).d; });
}

}  // namespace

void wgmma_wait(int pending) {
  std::vector<Product> products = in_flight().products.retire(pending);
  converge(&products, run_products);
}

void warp_mma(Format format, float* d, const uint32_t* a, const uint32_t* b) {
  WarpProduct product{format, d, a, b};
  converge(&product, run_warp_product);
}

}  // namespace hopkern::emulator
