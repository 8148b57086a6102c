#include <cstdio>

#include "treadle/treadle.hpp"

int main() {
  float values[] = {1, 7, -2, 2};
  const treadle::Tensor x(values, treadle::DataType::kFloat32, {2, 2});
  const treadle::Status status = treadle::RmsNorm({}, {.x = &x, .out = &x});
  std::printf("%.3f %.3f %.3f %.3f\n%s", values[0], values[1], values[2],
              values[3], status.message().c_str());
  return status.ok() ? 0 : 1;
}
