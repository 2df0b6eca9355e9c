// The two passes of a clipped gradient step, over all the parameters at once.
#pragma once

#include "array.h"

namespace charcnn {

struct SquaredNorm {
  std::vector<Array> arrays;  // any shapes, one dtype

  void check() const {
    for (const Array& array : arrays) {
      require(array.dtype == arrays[0].dtype, "expected gradients of one dtype");
    }
  }
};

// parameters[i] += scale * gradients[i]. Where rows[i] is present, the gradient holds only those
// rows of the parameter, which must be distinct.
struct AddScaled {
  std::vector<Array> parameters;
  std::vector<Array> gradients;
  std::vector<Array> rows;
  double scale;

  void check() const {
    require(gradients.size() == parameters.size() && rows.size() == parameters.size(),
            "expected a gradient, and rows or None, for each parameter");
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      const Array &parameter = parameters[i], &gradient = gradients[i];
      expect_optional(rows[i], "rows", DType::int64, {gradient.shape[0]});
      require(parameter.dtype == parameters[0].dtype && gradient.dtype == parameter.dtype &&
                  gradient.rank == parameter.rank &&
                  std::equal(parameter.shape + rows[i].present, std::end(parameter.shape),
                             gradient.shape + rows[i].present),
              "expected parameters of one dtype, and gradients shaped like them");
    }
  }
};

// On a GPU the host must not wait for the norm, so one call makes both passes. With a `rate` it
// steps the parameters, unless the norm is not finite. Without, it clips the gradients in place.
struct ClippedStep {
  std::vector<Array> gradients;  // float32, dense
  std::vector<Array> parameters;
  Array rate;  // optional ()
  double max_norm, epsilon;
  Array norm;  // (), before clipping

  void check() const {
    expect(norm, "norm", DType::float32, {});
    expect_optional(rate, "rate", DType::float32, {});
    for (const Array& gradient : gradients) {
      require(gradient.dtype == DType::float32, "expected float32 gradients");
    }
    if (rate.present) AddScaled{parameters, gradients, {gradients.size(), Array{}}}.check();
  }
};

void clipped_step(const Context&, const ClippedStep&);
double squared_norm(const Context&, const SquaredNorm&);
void add_scaled(const Context&, const AddScaled&);

}  // namespace charcnn
