// The Python module. Ops check their own shapes and indices; here they give up the GIL and take their device's lock.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "attention.h"
#include "corpus.h"
#include "dispatch.h"
#include "experts.h"
#include "measure.h"
#include "recording.h"
#include "recurrent.h"
#include "sampling.h"
#include "selfcheck.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace drafttree;

namespace {

template <class T, size_t Dimensions>
using Array = nb::ndarray<const T, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;
using Ids = std::vector<int>;
using Values = std::vector<float>;
using Stored = std::tuple<Array<uint8_t, 1>, std::string, int, int, float, Array<uint8_t, 1>>;
using PenaltyArrays = std::tuple<Array<int, 1>, Array<int, 1>, Array<float, 1>>;
using LayoutFields = std::tuple<int, int, bool>;
using RowParts = std::vector<std::tuple<const Matrix*, int, std::optional<Array<int, 1>>>>;  // Logits, row and ids.

WeightLayout layout_of(const LayoutFields& fields) {
  const auto [streams, lead_bytes, bf12] = fields;
  return {streams, lead_bytes, bf12};
}

Query query_of(const RowParts& parts, const LogitParams* params, uint64_t key) {
  Query query{{}, params, key};
  for (const auto& [logits, row, ids] : parts) {
    require(logits && params, "a query needs logits and a rule");
    query.segments.push_back(ids ? segment_of(*logits, row, {ids->data(), ids->size()}) : segment_of(*logits, row));
  }
  return query;
}

Source source_of(const Stored& stored) {
  const auto& [bytes, format, outputs, inputs, factor, grid] = stored;
  const auto view = [](const Array<uint8_t, 1>& array) { return std::as_bytes(std::span(array.data(), array.size())); };
  return {view(bytes), parse_format(format), outputs, inputs, factor, view(grid)};
}

template <class T>
std::vector<T> vector_of(const Array<T, 1>& array) {
  return std::vector<T>(array.data(), array.data() + array.size());
}

SharedPenalties penalties_of(const PenaltyArrays& arrays) {
  const auto& [repeated, biased, biases] = arrays;
  return {vector_of<int>(repeated), vector_of<int>(biased), vector_of<float>(biases)};
}

struct Running {
  explicit Running(Device& device) : lock(device.mutex) {}
  nb::gil_scoped_release release;
  std::lock_guard<std::mutex> lock;
};

// Binds a function whose first argument is the device.
template <class Result, class... Arguments>
auto op(Work work, Result (*function)(Device&, Arguments...)) {
  return [work, function](Device& device, Arguments... arguments) {
    const Running running(device);
    const Timed timed(device, work);
    return function(device, arguments...);
  };
}

void bind_records(nb::module_& module) {
  nb::class_<Matrix>(module, "Matrix")
      .def("__init__",
           [](Matrix* self, const Array<float, 2>& values) {
             require(values.shape(0) <= 1 << 28 && values.shape(1) <= 1 << 28, "the array is too large");
             new (self) Matrix(int(values.shape(0)), int(values.shape(1)));
             for (int r = 0; r < self->rows(); ++r) {
               std::copy_n(values.data() + r * values.shape(1), self->columns(), self->row(r));
             }
           })
      .def_prop_ro("rows", &Matrix::rows)
      .def(
          "numpy",
          [](Matrix& self) {
            return nb::ndarray<nb::numpy, float>(self.row(0), {size_t(self.rows()), size_t(self.columns())},
                                                 nb::handle(), {self.stride(), 1});
          },
          nb::rv_policy::reference_internal);

  nb::class_<Weight>(module, "Weight").def_prop_ro("bytes", &Weight::bytes);

  nb::class_<Norm>(module, "Norm").def(nb::init<const Values&, float, bool, const Values&>());

  nb::class_<Experts>(module, "Experts")
      .def("__init__",
           [](Experts* self, std::vector<Weight> gates, std::vector<Weight> ups, std::vector<Weight> downs,
              const std::string& activation, int active, bool sigmoid, bool normalized, Values bias, Values scales) {
             new (self) Experts(std::move(gates), std::move(ups), std::move(downs), parse_activation(activation),
                                {active, sigmoid, normalized, std::move(bias), std::move(scales)});
           })
      .def_ro("reads", &Experts::reads);

  nb::class_<Mixer>(module, "Mixer")
      .def("__init__",
           [](Mixer* self, std::tuple<int, int, int, int, int, std::string, bool> shape, const Matrix& convolution,
              const Matrix& by_head, const Values& norm, float epsilon, float least, float most) {
             const auto& [heads, head_size, groups, state_size, taps, kind, interleaved] = shape;
             new (self) Mixer({heads, head_size, groups, state_size, taps, parse_mixer_kind(kind), interleaved},
                              convolution, by_head, norm, epsilon, least, most);
           });

  nb::class_<Recurrent>(module, "Recurrent")
      .def(nb::init<const Mixer&, int>())
      .def_prop_ro("bytes", &Recurrent::bytes)
      .def("tolist", [](const Recurrent& self) {
        Values values;
        for (const Recurrent::Layer& layer : self.layers) {
          for (const Values* part : {&layer.state, &layer.inputs})
            values.insert(values.end(), part->begin(), part->end());
        }
        return values;
      });

  nb::class_<Cache>(module, "Cache")
      .def("__init__",
           [](Cache* self, int layers, int heads, int head_size, const std::string& type) {
             new (self) Cache(layers, heads, head_size, parse_cache_type(type));
           })
      .def_prop_ro("page_bytes", &Cache::page_bytes);

  nb::class_<Layout>(module, "Layout")
      .def("__init__", [](Layout* self, std::vector<std::tuple<Ids, int, Ids, int>> given) {
        std::vector<Span> spans;
        for (auto& [pages, committed, parents, query_rows] : given) {
          spans.push_back({std::move(pages), committed, std::move(parents), query_rows});
        }
        new (self) Layout(std::move(spans));
      });

  nb::class_<LogitParams>(module, "Rule")
      .def(
          "__init__",
          [](LogitParams* self, int vocabulary, Ids repeated, float penalty, Ids biased, Values biases,
             float temperature, int top_k, float top_p, float min_p, const nb::bytes& allowed,
             const std::optional<PenaltyArrays>& shared) {
            std::vector<uint32_t> words((allowed.size() + 3) / 4);
            std::copy_n(allowed.c_str(), allowed.size(), reinterpret_cast<char*>(words.data()));
            new (self) LogitParams{vocabulary,
                                   std::move(repeated),
                                   penalty,
                                   std::move(biased),
                                   std::move(biases),
                                   temperature,
                                   top_k,
                                   top_p,
                                   min_p,
                                   std::move(words),
                                   shared ? penalties_of(*shared) : SharedPenalties{}};
          },
          "vocabulary"_a, "repeated"_a, "repetition_penalty"_a, "biased"_a, "biases"_a, "temperature"_a, "top_k"_a,
          "top_p"_a, "min_p"_a, "allowed"_a, "shared"_a.none());
}

// The ops that blocks are made of. A device runs each one, and a recording has a method that takes it down instead.
void bind_block_ops(nb::class_<Device>& devices, nb::class_<Recording>& recordings) {
  const auto def = [&](const char* name, Work work, auto function, auto... names) {
    devices.def(name, op(work, function), names...);
    recordings.def(name, [=](Recording& self, const nb::args& given) { return self.add(work, function, given); });
  };
  def("take", Work::other, +[](Device&, const Matrix& x, const Ids& rows) { return take_rows(x, rows); });
  def(
      "columns", Work::other,
      +[](Device&, const Matrix& x, int first, int count) { return take_columns(x, first, count); });
  def("normalize", Work::matmuls, normalize);
  def("add_normed", Work::matmuls, add_normed);
  def(
      "gate", Work::matmuls,
      +[](Device& device, const Matrix& values, const Matrix& gates, const std::string& activation) {
        return gate(device, values, gates, parse_activation(activation));
      });
  def(
      "linear", Work::matmuls,
      +[](Device& device, const Matrix& x, const Weight& weight, const Norm* norm, const Matrix* residual,
          const std::string& activation, float scale) {
        const Weight* one[] = {&weight};
        return std::move(linear(device, x, one, norm, residual, parse_activation(activation), scale).front());
      },
      "x"_a, "weight"_a, "norm"_a.none(), "residual"_a.none(), "activation"_a, "scale"_a);
  def(
      "linears", Work::matmuls,
      +[](Device& device, const Matrix& x, const std::vector<const Weight*>& weights, const Norm* norm,
          const std::string& activation,
          float scale) { return linear(device, x, weights, norm, nullptr, parse_activation(activation), scale); },
      "x"_a, "weights"_a, "norm"_a.none(), "activation"_a, "scale"_a);
  def(
      "gated", Work::matmuls,
      +[](Device& device, const Matrix& x, const Weight& gate, const Weight& up, const Norm* norm,
          const std::string& activation) { return gated(device, x, gate, up, norm, parse_activation(activation)); },
      "x"_a, "gate"_a, "up"_a, "norm"_a.none(), "activation"_a);
  def("mix_experts", Work::experts, mix_experts, "x"_a, "logits"_a, "experts"_a, "residual"_a.none());
  def(
      "attend", Work::attention,
      +[](Device& device, const Matrix* queries, const Matrix* keys, const Matrix* values, const Matrix* cos_sin,
          Cache& cache, const Layout& layout, int layer, float scale, int window, const Norm* query_norm,
          const Norm* key_norm, const Matrix* bias, const Norm* value_norm, const Matrix* sinks) {
        return attend(device, queries, keys, values, cos_sin, cache, layout,
                      {layer, scale, window, query_norm, key_norm, bias, value_norm, sinks});
      },
      "queries"_a.none(), "keys"_a.none(), "values"_a.none(), "rotation"_a.none(), "cache"_a, "layout"_a, "layer"_a,
      "scale"_a, "window"_a, "query_norm"_a.none(), "key_norm"_a.none(), "bias"_a.none(), "value_norm"_a.none(),
      "sinks"_a.none());
  def("scan", Work::recurrence, scan, "gates"_a, "inputs"_a, "steps"_a, "mixer"_a, "states"_a, "layout"_a, "layer"_a,
      "strengths"_a.none());
  def("convolve", Work::recurrence, convolve);
}

void bind_other_ops(nb::class_<Device>& devices) {
  devices
      .def("pack", op(
                       Work::other,
                       +[](Device& device, const Stored& stored, const std::string& format, const Values& bias,
                           const LayoutFields& layout) {
                         return pack_weight(device, source_of(stored), parse_format(format), bias, layout_of(layout));
                       }))
      .def("embed", op(
                        Work::other, +[](Device&, const Weight& weight, const Ids& ids) { return embed(weight, ids); }))
      .def("subset", op(
                         Work::sampling,
                         +[](Device& device, const Weight& weight, const Array<int, 1>& ids) {
                           return subset(device, weight, {ids.data(), ids.size()});
                         }))
      .def(
          "place",
          op(
              Work::other,
              +[](Device& device, const Matrix& x, float scale, const Weight* table, const Layout& layout, int offset) {
                if (!table) return add(device, x, scale, nullptr);
                Ids ids;
                for (const Layout::Row& row : layout.rows)
                  ids.push_back(int(std::min<int64_t>(int64_t{row.position} + offset, table->outputs - 1)));
                const Matrix positions = embed(*table, ids);
                return add(device, x, scale, &positions);
              }),
          "x"_a, "scale"_a, "table"_a.none(), "layout"_a, "offset"_a)
      .def("replay", op(Work::recurrence, replay))
      .def("snapshot", op(Work::recurrence, snapshot))
      .def("grow", op(
                       Work::other, +[](Device&, Cache& cache, int pages) { cache.grow(pages); }))
      .def("copy_slots", op(
                             Work::attention, +[](Device& device, Cache& cache, const Ids& sources,
                                                  const Ids& targets) { cache.copy(device, sources, targets); }))
      .def("rotation", op(
                           Work::attention,
                           +[](Device&, const Layout& layout, const Values& frequencies, float amplitude, float growth,
                               int period) { return rotation(layout, frequencies, amplitude, growth, period); }))
      .def("rank", op(
                       Work::sampling,
                       +[](Device& device, const std::vector<std::tuple<RowParts, const LogitParams*, uint64_t>>& asked,
                           int count, float score_temperature) {
                         std::vector<Query> queries;
                         for (const auto& [parts, params, key] : asked) queries.push_back(query_of(parts, params, key));
                         return rank(device, queries, count, score_temperature);
                       }))
      .def("probabilities", op(
                                Work::sampling,
                                +[](Device& device, const RowParts& parts, const LogitParams& params) {
                                  return probabilities(device, query_of(parts, &params, 0));
                                }))
      .def("logprobs", op(Work::sampling, logprobs));
}

void bind_measurements(nb::class_<Device>& devices) {
  devices.def("read_bandwidth", op(Work::other, read_bandwidth))
      .def("multiply_rate",
           op(
               Work::other, +[](Device& device, const Weight& weight) { return multiply_rate(device, weight.format); }))
      .def("time_matmuls",
           op(
               Work::other,
               +[](Device& device, const std::vector<std::tuple<std::string, LayoutFields, int>>& given, size_t size) {
                 std::vector<Trial> trials;
                 for (const auto& [format, layout, rows] : given)
                   trials.push_back({parse_format(format), layout_of(layout), rows});
                 return time_matmuls(device, trials, size);
               }))
      .def("seconds", [](Device& device) {
        const Running running(device);
        std::map<std::string, double> seconds{{"parallel", device.pool.parallel_seconds()}};
        for (size_t work = 0; work < kWorkNames.size(); ++work) seconds[kWorkNames[work]] = device.seconds[work];
        return seconds;
      });
}

void bind_device(nb::module_& module) {
  nb::class_<Placeholder>(module, "Placeholder");
  nb::class_<Recording> recordings(module, "Recording");
  recordings.def(nb::init<>()).def("input", &Recording::input).def("finish", &Recording::finish);

  nb::class_<Device> devices(module, "Device");
  devices
      .def("__init__", [](Device* self, const std::string& kernels,
                          int threads) { new (self) Device(find_kernels(kernels), threads); })
      .def("run", [](Device& device, const Recording& recording, const nb::args& inputs) {
        Recording::Frame frame = recording.load(inputs);
        const Running running(device);
        return recording.run(device, frame);
      });
  bind_block_ops(devices, recordings);
  bind_other_ops(devices);
  bind_measurements(devices);
}

}  // namespace

NB_MODULE(_native, module) {
  nb::set_leak_warnings(false);  // A daemon thread may still hold a model when Python exits.
  module.attr("PAGE_TOKENS") = kPageTokens;
  module.def("runnable_kernels", runnable_kernels);
  module.def("supported_kernels", [] {
    std::vector<std::string> names;
    for (const Kernels* kernels : supported_kernels()) names.emplace_back(kernels->name);
    return names;
  });
  module.def(
      "self_check", [](const std::string& name) { return self_check(find_kernels(name)); },
      nb::call_guard<nb::gil_scoped_release>());
  module.def("held_bytes", [](const std::string& format) { return held_bytes(parse_format(format)); });
  module.def("decode", [](const Stored& stored) { return decode(source_of(stored)); });
  module.def(
      "sort_contexts",
      [](const Array<uint8_t, 1>& backwards, int context,
         nb::ndarray<int, nb::ndim<1>, nb::c_contig, nb::device::cpu> order) {
        const nb::gil_scoped_release release;
        sort_contexts({backwards.data(), backwards.size()}, context, {order.data(), order.size()});
      },
      "backwards"_a, "context"_a, "order"_a.noconvert());
  bind_records(module);
  bind_device(module);
}
