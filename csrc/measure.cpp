#include "measure.h"

#include <algorithm>
#include <cstring>

#include "linear.h"

namespace drafttree {
namespace {

constexpr size_t kPiece = 1 << 20;
constexpr WeightLayout kWaysToRead[] = {{1, 4096}, {2, 1024}, {4, 512}, {4, 1024}};
constexpr int kTrialInputs = 2048, kTrialOutputs = 8192;  // A matrix of a small model's MLP.

// The median time of `count` runs, each of run(index), which take turns.
template <class Run>
std::vector<double> median_seconds(size_t count, int sweeps, const Run& run) {
  std::vector<std::vector<double>> seconds(count);
  for (int sweep = 0; sweep < sweeps; ++sweep) {
    for (size_t index = 0; index < count; ++index) {
      const auto start = std::chrono::steady_clock::now();
      run(index);
      seconds[index].push_back(std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    }
  }
  std::vector<double> medians;
  for (std::vector<double>& taken : seconds) {
    std::ranges::sort(taken);
    medians.push_back(taken[sweeps / 2]);
  }
  return medians;
}

// Zeros that have been written, so that each has a page of its own.
std::shared_ptr<std::byte> blank_memory(Device& device, size_t size) {
  require(size >= kPiece && size <= size_t{1} << 36, "the size to read must be between 1 MiB and 64 GiB");
  auto data = Arena().take(size);
  device.pool.run(int(size / kPiece), [&](int piece, int) { std::memset(data.get() + piece * kPiece, 0, kPiece); });
  return data;
}

}  // namespace

double read_bandwidth(Device& device, size_t size) {
  const auto data = blank_memory(device, size);
  const int pieces = int(size / kPiece);
  const auto seconds = median_seconds(std::size(kWaysToRead), 3, [&](size_t way) {
    device.pool.run(
        pieces, [&](int piece, int) { device.kernels.read(data.get() + piece * kPiece, kPiece, kWaysToRead[way]); });
  });
  return double(pieces * kPiece) / std::ranges::min(seconds);
}

double multiply_rate(Device& device, Format format) {
  constexpr int kRounds = 1 << 14;
  const auto peak_throughput = device.kernels.matmul[int(format)].peak_throughput;
  const int tasks = 64 * device.pool.threads();
  const auto run = [&](size_t) { device.pool.run(tasks, [&](int, int) { peak_throughput(kRounds); }); };
  return tasks * peak_throughput(kRounds) / median_seconds(1, 5, run).front();
}

std::vector<double> time_matmuls(Device& device, std::span<const Trial> trials, size_t size) {
  const auto data = blank_memory(device, size);
  std::vector<Weight> weights;
  std::vector<Matrix> inputs;
  for (const Trial& trial : trials) {
    Weight& weight = weights.emplace_back(device.kernels, trial.format, kTrialOutputs, kTrialInputs, trial.layout);
    require(weight.bytes() <= size, "the memory is too small for a trial");
    if (weight.layout.bf12) weight.bf12.emplace(0, weight.panels(), weight.panel_columns);
    std::fill_n(inputs.emplace_back(trial.rows, kTrialInputs).row(0), size_t(trial.rows) * kTrialInputs, 1.0f);
  }
  size_t offset = 0;
  std::vector<double> seconds = median_seconds(trials.size(), 15, [&](size_t index) {
    Weight* weight = &weights[index];
    if (offset + weight->bytes() > size) offset = 0;
    weight->data = {data, data.get() + offset};
    offset += weight->bytes();
    linear(device, inputs[index], {&weight, 1}, nullptr, nullptr);
  });
  for (double& taken : seconds) taken /= double(kTrialInputs) * kTrialOutputs;
  return seconds;
}

}  // namespace drafttree
