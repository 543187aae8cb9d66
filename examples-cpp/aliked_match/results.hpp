// A pair's features and matches on the host, as lines to draw and as a file.
#pragma once

#include <tenon/features.hpp>

class Results {
 public:
  // A row of the first side and one of the second, in turn.
  std::vector<int64_t> pairs;

  Results(const tenon::Context& context, const tenon::Features& a, const tenon::Features& b,
          std::vector<int64_t> matches)
      : pairs(std::move(matches)), width_(static_cast<size_t>(a.descriptors.size(1))) {
    for (const tenon::Features* side : {&a, &b})
      sides_.push_back({context.download<float>(side->keypoints), context.download<float>(side->scores),
                        context.download<float>(side->descriptors)});
  }

  size_t count(size_t side) const { return sides_[side].scores.size(); }

  // The x and y of each match's two ends.
  std::vector<float> lines() const {
    std::vector<float> ends;
    for (size_t at = 0; at < pairs.size(); ++at) {
      const auto keypoint = sides_[at % 2].keypoints.begin() + 2 * pairs[at];
      ends.insert(ends.end(), keypoint, keypoint + 2);
    }
    return ends;
  }

  std::string as_safetensors() const {
    std::string header, data;
    // No columns means one axis.
    const auto add = [&](const std::string& name, const char* type, const auto& values, size_t columns) {
      const std::string shape = columns ? std::to_string(values.size() / columns) + "," + std::to_string(columns)
                                        : std::to_string(values.size());
      header += (header.empty() ? "{\"" : ",\"") + name + R"(":{"dtype":")" + type + R"(","shape":[)" + shape +
                R"(],"data_offsets":[)" + std::to_string(data.size());
      data.append(reinterpret_cast<const char*>(values.data()), values.size() * sizeof values[0]);
      header += "," + std::to_string(data.size()) + "]}";
    };
    add("matches", "I64", pairs, 2);
    for (size_t side = 0; side < 2; ++side) {
      const std::string prefix = side == 0 ? "a." : "b.";
      add(prefix + "keypoints", "F32", sides_[side].keypoints, 2);
      add(prefix + "scores", "F32", sides_[side].scores, 0);
      add(prefix + "descriptors", "F32", sides_[side].descriptors, width_);
    }
    header += "}";
    header.resize((header.size() + 7) / 8 * 8, ' ');
    const uint64_t length = header.size();
    return std::string(reinterpret_cast<const char*>(&length), sizeof length) + header + data;
  }

 private:
  struct Side {
    std::vector<float> keypoints, scores, descriptors;
  };

  size_t width_;
  std::vector<Side> sides_;
};
