// The Python face of one backend. Every backend (an instruction set, or CUDA) links this file into
// a module of its own, so code built for one can never be reached from another.
//
// A kernel is called as kernel(context, arguments): two tuples that list the fields of Context and
// of the op's struct in order. Tensors are read through their Python attributes, which keeps the
// module independent of torch's version and ABI.
#include <pybind11/pybind11.h>

#include <type_traits>

#include "char_conv.h"
#include "cluster_softmax.h"
#include "highway.h"
#include "sgd.h"
#ifdef CHARCNN_CUDA
#include "cross_entropy.h"
#include "cuda/machine.h"
#include "padding.h"
#include "resident_lstm.h"
#else
#include "cluster_distribution.h"
#include "cpu/machine.h"
#include "draw.h"
#include "dropout.h"
#include "full_softmax.h"
#include "hierarchical_softmax.h"
#include "linear.h"
#include "lstm.h"
#include "lstm_stack.h"
#include "rows.h"
#include "topk.h"
#endif

namespace py = pybind11;

namespace charcnn {
namespace {

#ifdef CHARCNN_DEVICE_ATTRIBUTE
constexpr const char* kOnDevice = CHARCNN_DEVICE_ATTRIBUTE;
#else
constexpr const char* kOnDevice = "is_cpu";
#endif

// What a tensor is asked for. The objects live as long as the process.
struct TorchNames {
  py::str on_device{kOnDevice}, dtype{"dtype"}, shape{"shape"}, data_ptr{"data_ptr"},
      is_contiguous{"is_contiguous"};
  std::vector<py::object> dtypes;
};
const TorchNames* names;

Array view(py::handle tensor) {
  Array array;
  if (tensor.is_none()) return array;
  if (!tensor.attr(names->on_device).cast<bool>()) {
    throw std::invalid_argument("expected all tensors on one device, received one on " +
                                std::string(py::str(tensor.attr("device"))));
  }
  require(tensor.attr(names->is_contiguous)().cast<bool>(), "expected a contiguous tensor");

  const py::object dtype = tensor.attr(names->dtype);
  const auto known = std::find_if(names->dtypes.begin(), names->dtypes.end(),
                                  [&](const py::object& other) { return dtype.is(other); });
  if (known == names->dtypes.end()) {
    throw py::type_error("no kernel takes " + std::string(py::str(dtype)));
  }
  const py::tuple shape = tensor.attr(names->shape);
  require(shape.size() <= Array::kMaxRank, "expected at most 3 dimensions");

  array.present = true;
  array.dtype = static_cast<DType>(known - names->dtypes.begin());
  for (py::handle extent : shape) array.shape[array.rank++] = extent.cast<Index>();
  array.data = reinterpret_cast<void*>(tensor.attr(names->data_ptr)().cast<std::uintptr_t>());
  return array;
}

template <class T>
T convert(py::handle value);

// Stands for one item of a tuple, and becomes whichever type the struct's field has.
struct Field {
  py::handle value;

  template <class T>
  operator T() const {
    return convert<T>(value);
  }
};

template <class T, class Indices, class = void>
constexpr bool kTakes = false;
template <class T, std::size_t... I>
constexpr bool kTakes<T, std::index_sequence<I...>, std::void_t<decltype(T{(I, Field{})...})>> =
    true;

// Builds a struct from a tuple, after counting its fields by trying ever longer initialisers.
template <class T, std::size_t... I>
T aggregate(const py::tuple& items, std::index_sequence<I...>) {
  using Longer = std::make_index_sequence<sizeof...(I) + 1>;
  if constexpr (kTakes<T, Longer>) {
    return aggregate<T>(items, Longer{});
  } else {
    require(items.size() == sizeof...(I), "expected one item for each field of the op's struct");
    return T{Field{PyTuple_GET_ITEM(items.ptr(), I)}...};
  }
}

template <class T>
T convert(py::handle value) {
  if constexpr (std::is_same_v<T, Array>) {
    return view(value);
  } else if constexpr (std::is_same_v<T, std::vector<Array>>) {
    T arrays;
    for (py::handle item : value) arrays.push_back(view(item));
    return arrays;
  } else if constexpr (std::is_same_v<T, Activation>) {
    const auto name = value.cast<std::string>();
    if (name == "tanh") return Activation::tanh;
    if (name == "relu") return Activation::relu;
    require(name == "none", "activation: expected tanh, relu or none");
    return Activation::none;
  } else if constexpr (std::is_same_v<T, Workspace>) {  // a function from bytes to an address
    const auto take = [](void* allocator, Index bytes) {
      py::gil_scoped_acquire locked;
      const py::object address = py::handle(static_cast<PyObject*>(allocator))(bytes);
      return reinterpret_cast<void*>(address.cast<std::uintptr_t>());
    };
    return T{take, value.ptr()};
  } else if constexpr (std::is_class_v<T>) {
    return aggregate<T>(value.cast<py::tuple>(), std::index_sequence<>{});
  } else {
    return value.cast<T>();
  }
}

template <class Result, class Arguments>
void bind(py::module_& module, const char* name,
          Result (*kernel)(const Context&, const Arguments&)) {
  module.def(name, [kernel](py::handle context_fields, py::handle argument_fields) {
    const auto context = convert<Context>(context_fields);
    const auto arguments = convert<Arguments>(argument_fields);
    arguments.check();
    py::gil_scoped_release unlocked;
    return kernel(context, arguments);
  });
}

}  // namespace
}  // namespace charcnn

PYBIND11_MODULE(kernels, module) {
  using namespace charcnn;
  auto* torch_names = new TorchNames;
  const auto torch = py::module_::import("torch");
  for (const char* dtype : kDTypeNames) torch_names->dtypes.push_back(torch.attr(dtype));
  names = torch_names;

  bind(module, "char_conv_forward", char_conv_forward);
  bind(module, "char_conv_backward", char_conv_backward);
  bind(module, "highway_forward", highway_forward);
  bind(module, "highway_backward", highway_backward);
  bind(module, "cluster_softmax_forward", cluster_softmax_forward);
  bind(module, "cluster_softmax_backward", cluster_softmax_backward);
#ifdef CHARCNN_CUDA
  bind(module, "cross_entropy_forward", cross_entropy_forward);
  bind(module, "cross_entropy_backward", cross_entropy_backward);
  bind(module, "padding_forward", padding_forward);
  bind(module, "padding_backward", padding_backward);
  bind(module, "resident_lstm_forward", resident_lstm_forward);
  bind(module, "resident_lstm_backward", resident_lstm_backward);
  bind(module, "clipped_step", clipped_step);
  module.def("obstacle", obstacle);
  module.attr("architectures") = CHARCNN_ARCHITECTURES;
#else
  bind(module, "cluster_distribution_forward", cluster_distribution_forward);
  bind(module, "cluster_distribution_backward", cluster_distribution_backward);
  bind(module, "topk", topk);
  bind(module, "cluster_topk", cluster_topk);
  bind(module, "draw", draw);
  bind(module, "cluster_draw", cluster_draw);
  bind(module, "dropout_mask", dropout_mask);
  bind(module, "matmul", matmul);
  bind(module, "full_softmax", full_softmax);
  bind(module, "hierarchical_softmax", hierarchical_softmax);
  bind(module, "lstm_forward", lstm_forward);
  bind(module, "lstm_backward", lstm_backward);
  bind(module, "lstm_stack", lstm_stack);
  bind(module, "unique_rows", unique_rows);
  bind(module, "sum_rows", sum_rows);
  bind(module, "squared_norm", squared_norm);
  bind(module, "add_scaled", add_scaled);
  module.def("runs_here", runs_here);
  module.def("has_bf16", has_bf16);
  module.def("has_openmp", has_openmp);
  module.def("retain_freed_memory", retain_freed_memory);
#endif
}
