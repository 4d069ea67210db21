// Layouts, matrices, and packing a checkpoint's rows into them.
#include "bindings/matrices.h"

#include "products/packing.h"
#include "products/products.h"

namespace ODDSMITH_NAMESPACE {
namespace {

using ByteRows = Array<const uint8_t, 2>;

const BlockFormat& checked_format(const std::string& name) {
  const BlockFormat* format = block_format(name);
  require(format, "there is no kernel for this block format");
  return *format;
}

Layout grouped_layout(Codes codes, FloatType scale_type, int block, bool has_zeros) {
  require(within(block, kGroup, kChunk) && kChunk % block == 0, "a block has 32, 64, 128 or 256 inputs");
  require(!has_zeros || codes == Codes::kUint4 || codes == Codes::kUint8, "only integer codes have zeros");
  return {codes, scale_type, block, false, has_zeros ? Offsets::kZeros : Offsets::kNone};
}

// `allocate(bytes)` supplies zeroed memory, so the caller decides where weights lie.
void init_matrix(PackedMatrix* self, const Layout& layout, Arithmetic arithmetic, Index outputs, Index inputs,
                 bool gated, const nb::callable& allocate) {
  require(within(outputs, 1, kMaxSize) && within(inputs, 1, kMaxSize), "a matrix side is out of range");
  require(arithmetic != Arithmetic::kInt8Dot || has_byte_dot(), "this CPU has no dot product of bytes");
  require(arithmetic == Arithmetic::kFloat || layout.has_integers(),
          "integer arithmetic needs integer weights");
  Matrix matrix{layout, arithmetic, outputs, inputs, gated, nullptr};
  auto storage = nb::cast<Array<uint8_t, 1>>(allocate(matrix.bytes()), false);
  require(extent(storage, 0) >= matrix.bytes(), "the storage is too small");
  matrix.data = reinterpret_cast<char*>(storage.data());
  new (self) PackedMatrix{matrix, storage};
}

Destination checked_destination(ThreadPool& pool, const Matrix& matrix, Index first, Index count) {
  require(within(first, 0, matrix.rows() - count), "the rows lie outside the matrix");
  return {pool, matrix, first, count};
}

void pack_float_rows(ThreadPool& pool, const PackedMatrix& packed, Index first, FloatType type,
                     const nb::ndarray<nb::ro, nb::ndim<2>, nb::device::cpu>& rows) {
  const Matrix& matrix = packed.matrix;
  const bool rounds = matrix.layout == kRoundedLayout;
  require(rounds || matrix.layout == Layout{Codes::kNone, type}, "the matrix has another layout");
  require(Index(rows.itemsize()) == item_bytes(type), "the rows have the wrong item size");
  require(extent(rows, 1) == matrix.inputs, "the rows have the wrong width");
  const Destination to = checked_destination(pool, matrix, first, extent(rows, 0));
  const FloatRows from{static_cast<const char*>(rows.data()), type, rows.stride(0), rows.stride(1)};
  without_gil([&] { rounds ? pack_rounded(to, from) : pack_floats(to, from); });
}

void pack_block_rows(ThreadPool& pool, const PackedMatrix& packed, Index first, const std::string& name,
                     const ByteRows& rows) {
  const Matrix& matrix = packed.matrix;
  const BlockFormat& format = checked_format(name);
  const Index block = format.layout.block;
  require(matrix.layout == format.layout, "the matrix has another layout");
  require(matrix.inputs % block == 0 && extent(rows, 1) == matrix.inputs / block * format.block_bytes,
          "the rows have the wrong width");
  const Destination to = checked_destination(pool, matrix, first, extent(rows, 0));
  without_gil([&] { pack_blocks(to, format, rows.data()); });
}

void pack_grouped_rows(ThreadPool& pool, const PackedMatrix& packed, Index first, const ByteRows& codes,
                       const nb::ndarray<nb::ro, nb::ndim<2>, nb::c_contig, nb::device::cpu>& scales,
                       const std::optional<ByteRows>& zeros) {
  const Matrix& matrix = packed.matrix;
  const Layout& layout = matrix.layout;
  require(layout.quantized() && !layout.has_subscales &&
              layout.offsets == (zeros ? Offsets::kZeros : Offsets::kNone),
          "the matrix has another layout");
  require(extent(codes, 1) == matrix.inputs, "the rows have the wrong width");
  require(Index(scales.itemsize()) == item_bytes(layout.type), "the scales have the wrong item size");
  auto has_blocks = [&](const auto& array) {
    return extent(array, 0) == extent(codes, 0) && extent(array, 1) == ceil_div(matrix.inputs, layout.block);
  };
  require(has_blocks(scales) && (!zeros || has_blocks(*zeros)), "the scales or zeros have the wrong shape");
  const Destination to = checked_destination(pool, matrix, first, extent(codes, 0));
  const GroupedRows from{codes.data(), static_cast<const char*>(scales.data()),
                         zeros ? zeros->data() : nullptr};
  without_gil([&] { pack_grouped(to, from); });
}

}  // namespace

void define_matrices(nb::module_& module, nb::class_<ThreadPool>& pool) {
  module.def("has_byte_dot", has_byte_dot);
  nb::enum_<FloatType>(module, "FloatType")
      .value("bfloat16", FloatType::kBfloat16)
      .value("float16", FloatType::kFloat16)
      .value("float32", FloatType::kFloat32);
  nb::enum_<Codes>(module, "Codes")
      .value("uint4", Codes::kUint4)
      .value("uint8", Codes::kUint8)
      .value("e2m1", Codes::kE2m1)
      .value("e4m3", Codes::kE4m3);
  nb::enum_<Arithmetic>(module, "Arithmetic")
      .value("float", Arithmetic::kFloat)
      .value("int8", Arithmetic::kInt8)
      .value("int8_dot", Arithmetic::kInt8Dot);

  nb::class_<Layout>(module, "Layout")
      .def_static("of_floats", [](FloatType type) { return Layout{Codes::kNone, type}; })
      .def_static("of_rounded_floats", [] { return kRoundedLayout; })
      .def_static("of_blocks", [](const std::string& name) { return checked_format(name).layout; })
      .def_static("of_groups", grouped_layout)
      .def("__eq__", &Layout::operator==)
      .def_prop_ro("has_integers", &Layout::has_integers);
  nb::class_<PackedMatrix>(module, "Matrix").def("__init__", init_matrix);
  pool.def("pack_floats", pack_float_rows)
      .def("pack_blocks", pack_block_rows)
      .def("pack_groups", pack_grouped_rows, "matrix"_a, "first"_a, "codes"_a, "scales"_a, "zeros"_a.none());
}

}  // namespace ODDSMITH_NAMESPACE
