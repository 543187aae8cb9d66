// Rigid motions, and the one that best carries points onto their partners.
#pragma once

#include <array>
#include <cmath>
#include <vector>

namespace icp {

using Point = std::array<double, 3>;
using Matrix = std::array<Point, 3>;

inline Point cross(const Point& a, const Point& b) {
  return {a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]};
}

inline double dot(const Point& a, const Point& b) { return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]; }

inline Point plus(const Point& a, const Point& b, double factor = 1) {
  return {a[0] + factor * b[0], a[1] + factor * b[1], a[2] + factor * b[2]};
}

// Turns about `centre` by the length of `turn`, around its direction, and then shifts.
struct Motion {
  Point turn, centre, shift;

  Point operator()(const Point& point) const {
    const double angle = std::max(std::sqrt(dot(turn, turn)), 1e-12);
    const Point axis = plus({}, turn, 1 / angle), across = cross(axis, plus(point, centre, -1));
    return plus(plus(plus(point, across, std::sin(angle)), cross(axis, across), 1 - std::cos(angle)), shift);
  }
};

// The least-squares motion, for a small turn. It takes at least three pairs that are not in a line.
inline Motion fit(const std::vector<std::array<Point, 2>>& pairs) {
  Motion motion{};
  const double share = 1 / static_cast<double>(pairs.size());
  for (const auto& [from, to] : pairs)
    motion.centre = plus(motion.centre, from, share), motion.shift = plus(motion.shift, plus(to, from, -1), share);
  Matrix inertia{};
  Point torque{};
  for (const auto& [from, to] : pairs) {
    const Point arm = plus(from, motion.centre, -1);
    torque = plus(torque, cross(arm, plus(to, from, -1)));
    for (size_t row = 0; row < 3; ++row)
      inertia[row] = plus(inertia[row], arm, -arm[row]), inertia[row][row] += dot(arm, arm);
  }
  for (size_t axis = 0; axis < 3; ++axis) {
    const Point normal = cross(inertia[(axis + 1) % 3], inertia[(axis + 2) % 3]);
    motion.turn[axis] = dot(torque, normal) / dot(inertia[axis], normal);
  }
  return motion;
}

}  // namespace icp
