#pragma once

#include "bindings/checked.h"
#include "products/matrix.h"

namespace ODDSMITH_NAMESPACE {

struct PackedMatrix {
  Matrix matrix;
  Array<uint8_t, 1> storage;
};

}  // namespace ODDSMITH_NAMESPACE
