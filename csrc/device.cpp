#include "device.h"

#include <algorithm>
#include <chrono>
#include <cstring>

namespace drafttree {
namespace {

template <class Body>
double median_seconds(Device& device, int tasks, const Body& body) {
  std::array<double, 5> seconds;
  for (double& taken : seconds) {
    const auto start = std::chrono::steady_clock::now();
    device.pool.run(tasks, body);
    taken = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }
  std::sort(seconds.begin(), seconds.end());
  return seconds[seconds.size() / 2];
}

}  // namespace

double read_bandwidth(Device& device, size_t size) {
  constexpr size_t kPiece = 1 << 20;
  require(size >= kPiece && size <= size_t{1} << 36, "the size to read must be between 1 MiB and 64 GiB");
  const int pieces = int(size / kPiece);
  const auto data = Arena().take(size);
  device.pool.run(pieces, [&](int piece, int) { std::memset(data.get() + piece * kPiece, 1, kPiece); });
  const auto read = [&](int piece, int) { device.kernels.read(data.get() + piece * kPiece, kPiece); };
  return double(pieces * kPiece) / median_seconds(device, pieces, read);
}

double multiply_rate(Device& device, Format format) {
  constexpr int kRounds = 1 << 14;
  const auto peak_throughput = device.kernels.matmul[int(format)].peak_throughput;
  const int tasks = 64 * device.pool.threads();
  return tasks * peak_throughput(kRounds) / median_seconds(device, tasks, [&](int, int) { peak_throughput(kRounds); });
}

}  // namespace drafttree
