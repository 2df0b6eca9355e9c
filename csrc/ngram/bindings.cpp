// A module of its own, so that n-gram commands start without torch or OpenMP.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>

#include "arpa.h"

namespace py = pybind11;

namespace charcnn {
namespace {

template <class T>
using Array = py::array_t<T, py::array::c_style>;

py::bytes format(const ArpaLines& lines, Array<int32_t> ids, Array<float> prob,
                 std::optional<Array<float>> backoff) {
  if (ids.ndim() != 2 || prob.size() != ids.shape(0) || (backoff && backoff->size() != prob.size()))
    throw py::value_error("expected ids (count, order) and one number for each of its rows");
  const NgramRows rows{size_t(ids.shape(0)), size_t(ids.shape(1)), ids.mutable_data(),
                       prob.mutable_data(), backoff ? backoff->mutable_data() : nullptr};
  std::string text;
  {
    py::gil_scoped_release released;
    text = lines.format(rows);
  }
  return py::bytes(text);
}

// (ids, prob, backoff, number of good lines)
py::tuple parse(const ArpaLines& lines, std::string_view text, size_t count, size_t order) {
  Array<int32_t> ids({count, order});
  Array<float> prob(count), backoff(count);
  const NgramRows rows{count, order, ids.mutable_data(), prob.mutable_data(),
                       backoff.mutable_data()};
  size_t good;
  {
    py::gil_scoped_release released;
    good = lines.parse(text, rows);
  }
  return py::make_tuple(ids, prob, backoff, good);
}

}  // namespace
}  // namespace charcnn

PYBIND11_MODULE(kernels, module) {
  py::class_<charcnn::ArpaLines>(module, "ArpaLines")
      .def(py::init<std::vector<std::string>>())
      .def("format", &charcnn::format)
      .def("parse", &charcnn::parse);
}
