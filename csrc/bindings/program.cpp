// Traces a Python function of tensors into a program, and runs it.
#include <algorithm>

#include "bindings/adapters.h"
#include "bindings/step.h"

namespace ODDSMITH_NAMESPACE {
namespace {

struct TracedProgram {
  std::shared_ptr<Trace> trace;
  Index inputs, result;
};

// `function` is called once, with a tensor for each of `widths`, and returns a tensor.
void init_program(TracedProgram* self, const nb::callable& function, const std::vector<Index>& widths) {
  require(!widths.empty(), "a program needs an input");
  auto trace = std::make_shared<Trace>();
  nb::list inputs;
  for (Index width : widths) {
    require(within(width, 1, kMaxSize), "the width is out of range");
    inputs.append(Tensor{trace, trace->program.new_tensor(width)});
  }
  auto result = nb::cast<Tensor>(function(*inputs));
  require(result.trace == trace, "the result belongs to another program");
  trace->finished = true;
  new (self) TracedProgram{trace, Index(widths.size()), result.id};
}

// Gives None if the result is an input, which has then been overwritten.
std::optional<Array<float, 2>> run(const TracedProgram& traced, ThreadPool& pool,
                                   const std::vector<Array<float, 2>>& inputs, const Step* step,
                                   const Selection* selection) {
  const Program& program = traced.trace->program;
  require(Index(inputs.size()) == traced.inputs, "the program has another number of inputs");
  Frame frame{pool, extent(inputs[0], 0), step, selection, std::vector<float*>(program.tensors())};
  require(frame.rows <= kMaxSize, "x has too many rows");
  for (Index i = 0; i < traced.inputs; i++) {
    require(extent(inputs[i], 0) == frame.rows && extent(inputs[i], 1) == program.width(i),
            "an input has the wrong shape");
    frame.tensors[i] = inputs[i].data();
  }
  std::optional<Array<float, 2>> result;
  if (traced.result >= traced.inputs) {
    result = new_array<float>(frame.rows, program.width(traced.result));
    frame.tensors[traced.result] = result->data();
  }
  std::unique_ptr<void, void (*)(void*)> workspace(
      take_buffer(program.workspace_floats(frame) * sizeof(float)), return_buffer);
  without_gil([&] { program.run(std::move(frame), static_cast<float*>(workspace.get())); });
  return result;
}

Tensor add(const Tensor& total, const Tensor& x) {
  total.require_sibling(x, total.width());
  total.program().append([to = total.id, from = x.id, width = x.width()](const Frame& frame) {
    float *sums = frame[to], *terms = frame[from];
    for (Index i = 0; i < frame.rows * width; i++) sums[i] += terms[i];
  });
  return total;
}

// By a tensor of the same width, or of one column.
Tensor multiply(const Tensor& product, const Tensor& x) {
  product.require_sibling(x, x.width() == 1 ? 1 : product.width());
  const bool by_row = x.width() == 1;
  product.program().append(
      [to = product.id, from = x.id, width = product.width(), by_row](const Frame& frame) {
        float *values = frame[to], *factors = frame[from];
        for (Index row = 0; row < frame.rows; row++) {
          for (Index i = row * width; i < (row + 1) * width; i++) values[i] *= factors[by_row ? row : i];
        }
      });
  return product;
}

Tensor scale(const Tensor& x, float factor) {
  x.program().append([id = x.id, width = x.width(), factor](const Frame& frame) {
    std::for_each_n(frame[id], frame.rows * width, [factor](float& value) { value *= factor; });
  });
  return x;
}

Tensor columns(const Tensor& x, Index first, Index count) {
  require(within(first, 0, x.width()) && within(count, 1, x.width() - first), "the columns lie outside x");
  Tensor out = x.sibling(count);
  x.program().append([from = x.id, to = out.id, width = x.width(), first, count](const Frame& frame) {
    for (Index row = 0; row < frame.rows; row++)
      std::copy_n(frame[from] + row * width + first, count, frame[to] + row * count);
  });
  return out;
}

}  // namespace

void define_program(nb::module_& module) {
  nb::class_<Tensor>(module, "Tensor").def("__iadd__", add).def("__imul__", multiply).def("__imul__", scale);
  module.def("columns", columns);
  // An array that a kernel writes to is never converted: the result would land in a copy.
  nb::class_<TracedProgram>(module, "Program")
      .def("__init__", init_program)
      .def("run", run, "pool"_a, "inputs"_a.noconvert(), "step"_a.none(), "selection"_a = nb::none());
}

}  // namespace ODDSMITH_NAMESPACE
