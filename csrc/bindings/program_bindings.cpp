// The Python face of a Program. Widths are checked as it is built, and the rest when it runs.
#include "bindings/checked.h"
#include "runtime/program.h"

namespace ODDSMITH_NAMESPACE {
namespace {

using Weight = Array<const float, 1>;

struct CheckedProgram {
  Program program;
  std::vector<Bias> vectors{};  // Kept alive, like the matrices, for as long as the calls point at them.
  std::vector<PackedMatrix> matrices{};
  Index qkv = -1, attended = -1;
  bool has_run = false;  // From then on it cannot grow, since another thread may be running it.

  Index width(Index tensor) const {
    require(!has_run, "the program has run, and so is finished");
    require(within(tensor, 0, program.tensors() - 1), "there is no such tensor");
    return program.width(tensor);
  }

  Index norm(Index x, const Weight& weight, const Bias& bias, float epsilon, bool centered) {
    vectors.insert(vectors.end(), {weight, bias});
    return program.norm(x, checked_norm(width(x), weight, bias, epsilon, centered));
  }

  void norm_heads(Index x, Index first, Index count, const Weight& weight, const Bias& bias, float epsilon,
                  bool centered) {
    vectors.insert(vectors.end(), {weight, bias});
    program.norm_heads(x, first, count,
                       checked_norm(width(x), first, count, weight, bias, epsilon, centered));
  }

  const float* keep(Index x, const PackedMatrix& packed, const Bias& bias) {
    require(width(x) == packed.matrix.inputs, "x has the wrong width");
    matrices.push_back(packed);
    vectors.push_back(bias);
    return checked_bias(bias, packed.matrix.rows());
  }

  Index linear(Index x, const PackedMatrix& packed, const Bias& bias, Activation activation) {
    return program.linear(x, packed.matrix, keep(x, packed, bias), activation);
  }

  void add_linear(Index total, Index x, const PackedMatrix& packed, const Bias& bias) {
    require(width(total) == packed.matrix.outputs, "the sum has the wrong shape");
    program.add_linear(total, x, packed.matrix, keep(x, packed, bias));
  }

  void add(Index total, Index x) {
    require(width(total) == width(x), "the sum has the wrong shape");
    program.add(total, x);
  }

  Index attention(Index x, Index out_width) {
    require(width(x) > out_width && out_width > 0 && qkv < 0, "a program attends once, to part of qkv");
    return attended = program.attention(qkv = x, out_width);
  }

  template <class Item>
  void run(ThreadPool& pool, const Array<float, 2>& x, const AttentionPlan& plan, const Array<Item, 5>& cache,
           Index layer) {
    Index rows = extent(x, 0);
    require(extent(x, 1) == program.width(0) && rows <= kMaxSize, "x has the wrong width");
    require(qkv >= 0 && program.width(attended) == plan.heads().query_heads * plan.heads().dim,
            "the plan has the wrong heads");
    auto attend = checked_attention(pool, rows, program.width(qkv), plan, cache, layer);
    std::unique_ptr<void, void (*)(void*)> workspace(
        take_buffer(program.workspace_floats(rows) * sizeof(float)), return_buffer);
    has_run = true;
    without_gil(
        [&] { program.run(pool, x.data(), rows, static_cast<float*>(workspace.get()), std::ref(attend)); });
  }
};

}  // namespace

void define_program(nb::module_& module) {
  using P = CheckedProgram;
  nb::class_<P>(module, "Program")
      .def("__init__",
           [](P* self, Index width) {
             require(within(width, 1, kMaxSize), "the width is out of range");
             new (self) P{Program(width)};
           })
      .def("norm", &P::norm, "x"_a, "weight"_a, "bias"_a.none(), "epsilon"_a, "centered"_a)
      .def("norm_heads", &P::norm_heads, "x"_a, "first"_a, "count"_a, "weight"_a, "bias"_a.none(),
           "epsilon"_a, "centered"_a)
      .def("linear", &P::linear, "x"_a, "matrix"_a, "bias"_a.none(), "activation"_a)
      .def("add_linear", &P::add_linear, "sum"_a, "x"_a, "matrix"_a, "bias"_a.none())
      .def("add", &P::add)
      .def("attention", &P::attention)
      .def("run", &P::run<float>, "pool"_a, "x"_a.noconvert(), "plan"_a, "cache"_a.noconvert(), "layer"_a)
      .def("run_on_halves", &P::run<Half>, "pool"_a, "x"_a.noconvert(), "plan"_a, "cache"_a.noconvert(),
           "layer"_a);
}

}  // namespace ODDSMITH_NAMESPACE
