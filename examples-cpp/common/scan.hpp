// LiDAR scans: read from a KITTI-style file, or simulated.
#pragma once

#include <cmath>
#include <cstring>

#include "demo.hpp"

namespace demo {

// Rows of `columns` little-endian float32 values, (x, y, z) first, with no header.
inline Array read_scan(const std::filesystem::path& path, int64_t columns) {
  const std::string bytes = read_file(path);
  const size_t row_bytes = static_cast<size_t>(columns) * sizeof(float);
  if (bytes.size() % row_bytes != 0) {
    throw std::runtime_error(path.string() + " has " + std::to_string(bytes.size()) +
                             " bytes, which is not a whole number of points of " + std::to_string(columns) +
                             " float32 columns; set --columns (KITTI has 4, nuScenes 5)");
  }
  Array scan{{static_cast<int64_t>(bytes.size() / row_bytes), columns},
             std::vector<float>(bytes.size() / sizeof(float))};
  if (!bytes.empty()) std::memcpy(scan.values.data(), bytes.data(), bytes.size());
  return scan;
}

// A 64-beam spinning sensor 1.7 m above the ground, between walls at varying distances.
inline Array simulate_scan(int64_t columns) {
  Array scan{{0, columns}, {}};
  std::mt19937 random;
  std::uniform_real_distribution<double> delay;
  for (int beam = 0; beam < 64; ++beam) {
    for (int step = 0; step < 1100; ++step, ++scan.shape[0]) {
      // A real sensor's beams do not fire in step.
      const double slope = std::tan((2.0 - 0.42 * beam) * M_PI / 180), angle = (step + delay(random)) * 2 * M_PI / 1100;
      const double side = std::max(std::fabs(std::cos(angle)) / 2, std::fabs(std::sin(angle))),
                   wall = (9 + step / 50 * 7 % 13) / side;
      const double distance = slope < 0 ? std::min(wall, -1.7 / slope) : wall;
      const double point[] = {distance * std::cos(angle), distance * std::sin(angle), distance * slope,
                              distance < wall ? 0.2 : 0.6};
      for (int64_t column = 0; column < columns; ++column)
        scan.values.push_back(column < 4 ? static_cast<float>(point[column]) : 0);
    }
  }
  return scan;
}

// The file `named`, or else a real scan in the data folder with that many columns, or else a simulated one.
inline Array load_scan(std::string named, int64_t columns) {
  const auto sample = data_folder() / (columns == 3 ? "clouds/pcl_room_scan1.bin" : "clouds/smallgicp_source.bin");
  if (named.empty() && columns <= 4 && std::filesystem::exists(sample)) named = sample.string();
  const Array scan = named.empty() ? simulate_scan(columns) : read_scan(named, columns);
  std::printf("%s: %lld points\n", named.empty() ? "simulated scan" : named.c_str(),
              static_cast<long long>(scan.shape[0]));
  return scan;
}

}  // namespace demo
