// BatchNorm followed by ReLU, in float32. MASK=0 builds a backward that forgets the ReLU.
// It does without torch's headers, which take a minute to compile: tensors come as addresses.
#include <pybind11/pybind11.h>

#include <cmath>

namespace py = pybind11;
using Tensor = py::object;

struct Dense {
  Tensor tensor;
  float* at;
  explicit Dense(Tensor given) : tensor(given.attr("contiguous")()) {
    if (!tensor.attr("dtype").is(py::module_::import("torch").attr("float32")))
      throw std::runtime_error("float32 only");
    at = reinterpret_cast<float*>(tensor.attr("data_ptr")().cast<uintptr_t>());
  }
  long size(int axis) const { return tensor.attr("size")(axis).cast<long>(); }
  long numel() const { return tensor.attr("numel")().cast<long>(); }
  Dense like() const { return Dense(py::module_::import("torch").attr("empty_like")(tensor)); }
};

template <class Function>
void over_channel(const Dense& x, long c, Function function) {
  long batch = x.size(0), channels = x.size(1), image = x.numel() / batch / channels;
  for (long n = 0; n < batch; n++)
    for (long i = 0; i < image; i++) function((n * channels + c) * image + i);
}

py::tuple forward(Tensor input, Tensor weight, Tensor bias, Tensor running_mean,
                  Tensor running_var, bool training, double momentum, double eps) {
  Dense x(input), w(weight), b(bias), rm(running_mean), rv(running_var);
  if (!x.numel()) throw std::runtime_error("empty input");
  Dense y = x.like(), mean = w.like(), inverse = w.like();
  double count = x.numel() / x.size(1);
  for (long c = 0; c < w.numel(); c++) {
    double m = rm.at[c], v = rv.at[c];
    if (training) {
      m = v = 0;
      over_channel(x, c, [&](long i) { m += x.at[i] / count; });
      over_channel(x, c, [&](long i) { v += (x.at[i] - m) * (x.at[i] - m) / count; });
      rm.at[c] += momentum * (m - rm.at[c]);
      rv.at[c] += momentum * (v * count / (count - 1) - rv.at[c]);
    }
    double r = 1 / std::sqrt(v + eps);
    mean.at[c] = m, inverse.at[c] = r;
    over_channel(x, c, [&](long i) {
      double z = (x.at[i] - m) * r * w.at[c] + b.at[c];
      y.at[i] = z < 0 ? 0 : z;
    });
  }
  running_mean.attr("copy_")(rm.tensor), running_var.attr("copy_")(rv.tensor);
  return py::make_tuple(y.tensor, mean.tensor, inverse.tensor);
}

py::tuple backward(Tensor grad, Tensor input, Tensor output, Tensor weight, Tensor save_mean,
                   Tensor save_invstd, bool training) {
  Dense dy(grad), x(input), y(output), w(weight), mean(save_mean), inverse(save_invstd);
  Dense dx = x.like(), dw = w.like(), db = w.like();
  double count = x.numel() / x.size(1);
  for (long c = 0; c < w.numel(); c++) {
    auto dz = [&](long i) { return MASK && y.at[i] <= 0 ? 0.0 : dy.at[i]; };
    auto h = [&](long i) { return (double(x.at[i]) - mean.at[c]) * inverse.at[c]; };
    double sum = 0, along = 0;
    over_channel(x, c, [&](long i) { sum += dz(i), along += dz(i) * h(i); });
    over_channel(x, c, [&](long i) {
      double through = training ? (sum + h(i) * along) / count : 0;
      dx.at[i] = (dz(i) - through) * w.at[c] * inverse.at[c];
    });
    dw.at[c] = along, db.at[c] = sum;
  }
  return py::make_tuple(dx.tensor, dw.tensor, db.tensor);
}

PYBIND11_MODULE(fused_relu, module) {
  module.def("forward", &forward);  // without names, so its order must be found out
  module.def("backward", &backward, py::arg("grad"), py::arg("input"), py::arg("output"),
             py::arg("weight"), py::arg("save_mean"), py::arg("save_invstd"), py::arg("training"));
}
