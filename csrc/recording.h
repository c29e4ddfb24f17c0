// A sequence of ops that is taken down from Python once, and then run many times without it.
//
// While recording, placeholders stand for the inputs and for each op's results. Any other argument, such as a weight,
// is a constant. Ops size their own results, so one recording serves any number of rows.
#pragma once

#include <nanobind/nanobind.h>

#include <algorithm>
#include <functional>
#include <ranges>
#include <typeindex>

#include "weight.h"

namespace drafttree {

namespace nb = nanobind;

struct Placeholder {
  int index;  // Into a frame.
};

class Recording {
 public:
  using Value = std::shared_ptr<void>;
  using Frame = std::vector<Value>;  // What each placeholder stands for in one run.

  // A placeholder for the next input. The op that first takes it decides its type.
  Placeholder input() {
    require(steps_.empty(), "inputs come before the ops");
    loaders_.push_back(nullptr);
    return new_placeholder(typeid(void));
  }

  // Takes down function(device, given...). Returns a placeholder for its result, or a list of them for a list.
  template <class Result, class... Parameters>
  nb::object add(Work work, Result (*function)(Device&, Parameters...), const nb::args& given) {
    require(given.size() == sizeof...(Parameters), "an op has the wrong number of arguments");
    constants_.push_back(given);
    size_t next = 0;
    const std::tuple<Argument<Parameters>...> arguments{argument<Parameters>(given[next++])...};

    constexpr bool is_list = std::is_same_v<Result, std::vector<Matrix>>;
    const size_t first = slots_.size(),
                 count = is_list ? nb::len(nb::handle(given[1])) : 1;  // A result for each of the weights.
    nb::list results;
    for (size_t i = 0; i < count; ++i) results.append(new_placeholder(typeid(Matrix)));

    steps_.push_back({[=](Device& device, Frame& frame) {
      const Timed timed(device, work);
      Result result = std::apply([&](const auto&... each) { return function(device, each.get(frame)...); }, arguments);
      if constexpr (is_list) {
        for (size_t i = 0; i < count; ++i) frame[first + i] = std::make_shared<Matrix>(std::move(result.at(i)));
      } else {
        frame[first] = std::make_shared<Matrix>(std::move(result));
      }
    }});
    return is_list ? nb::object(results) : nb::object(results[0]);
  }

  // Names the results that a run returns. All others are freed after their last use.
  void finish(const std::vector<Placeholder>& outputs) {
    for (const Placeholder output : outputs) expect_type<Matrix>(output.index);
    outputs_ = outputs;
    for (size_t index = loaders_.size(); index < slots_.size(); ++index) {
      if (slots_[index].last_step < steps_.size()) steps_[slots_[index].last_step].frees.push_back(int(index));
    }
  }

  // The frame for a run. It borrows from `inputs`.
  Frame load(const nb::args& inputs) const {
    require(inputs.size() == loaders_.size(), "a recording has the wrong number of inputs");
    Frame frame(slots_.size());
    for (size_t i = 0; i < loaders_.size(); ++i) frame[i] = loaders_[i] ? loaders_[i](inputs[i]) : nullptr;
    return frame;
  }

  // This needs no GIL.
  std::vector<Matrix> run(Device& device, Frame& frame) const {
    for (const Step& step : steps_) {
      step.run(device, frame);
      for (int index : step.frees) frame[index] = nullptr;
    }
    std::vector<Matrix> outputs;
    for (const Placeholder output : outputs_) {  // Copied, since an output may be an input, or be named twice.
      const Matrix& found = Argument<const Matrix&>{output.index}.get(frame);
      Matrix& copy = outputs.emplace_back(found.rows(), found.columns());
      std::copy_n(found.row(0), size_t(found.rows()) * found.stride(), copy.row(0));
    }
    return outputs;
  }

 private:
  // What a parameter refers to: Matrix, for both `const Matrix&` and `const Matrix*`.
  template <class Parameter>
  using Referent = std::remove_cv_t<std::remove_pointer_t<std::remove_cvref_t<Parameter>>>;

  template <class Parameter>
  struct Argument {
    int index;  // Its placeholder's, or -1 for a constant.
    Value constant = nullptr;

    Parameter get(const Frame& frame) const {
      auto* value = static_cast<Referent<Parameter>*>((index < 0 ? constant : frame[index]).get());
      if constexpr (std::is_pointer_v<Parameter>) {
        return value;
      } else {
        require(value, "an argument is missing");
        return *value;
      }
    }
  };

  struct Slot {
    std::type_index type;
    size_t last_step;  // The last that needs it.
  };

  struct Step {
    std::function<void(Device&, Frame&)> run;
    std::vector<int> frees = {};
  };

  // Numbers, strings and lists are converted. Objects of our own classes are borrowed.
  template <class T>
  static constexpr bool kIsConverted = std::is_arithmetic_v<T> || std::ranges::range<T>;

  template <class T>
  static Value from_python(nb::handle object) {
    if (object.is_none()) return nullptr;
    if constexpr (kIsConverted<T>) {
      return std::make_shared<T>(nb::cast<T>(object));
    } else {
      return Value(Value(), nb::cast<T*>(object));
    }
  }

  Placeholder new_placeholder(std::type_index type) {
    slots_.push_back({type, steps_.size()});
    return {int(slots_.size()) - 1};
  }

  // Notes that the next step needs a placeholder's value as a T.
  template <class T>
  void expect_type(size_t index) {
    require(index < slots_.size(), "the placeholder is from another recording");
    Slot& slot = slots_[index];
    if (slot.type == typeid(void)) {
      slot.type = typeid(T);
      loaders_[index] = from_python<T>;
    }
    require(slot.type == typeid(T), "a placeholder is used as two types");
    slot.last_step = steps_.size();
  }

  template <class Parameter>
  Argument<Parameter> argument(nb::handle object) {
    if (!nb::isinstance<Placeholder>(object)) return {-1, from_python<Referent<Parameter>>(object)};
    const int index = nb::cast<Placeholder>(object).index;
    expect_type<Referent<Parameter>>(index);
    return {index};
  }

  std::vector<Value (*)(nb::handle)> loaders_;  // One for each input. Null if no op takes it.
  std::vector<Slot> slots_;
  std::vector<Step> steps_;
  std::vector<Placeholder> outputs_;
  std::vector<nb::object> constants_;  // Keeps what the steps have borrowed alive.
};

}  // namespace drafttree
