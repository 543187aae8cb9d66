// Image files, through libpng and libjpeg-turbo.
#pragma once

#include <png.h>
#include <turbojpeg.h>

#include <cmath>

#include "demo.hpp"
#include "options.hpp"

namespace demo {

// The files that the options "weights", "a" and "b" name, or else those in the data folder, or else none.
inline std::vector<std::string> weights_and_images(const Options& options) {
  if (!options["weights"].empty()) {
    if (options["b"].empty()) options.fail("give the weights and two images");
    return {options["weights"], options["a"], options["b"]};
  }
  const auto folder = data_folder() / "aliked";
  if (!std::filesystem::exists(folder / "aliked-n16.safetensors")) return {};
  return {folder / "aliked-n16.safetensors", folder / "images/tum_a.png", folder / "images/tum_b.png"};
}

// RGB, row by row.
struct Picture {
  int64_t height, width;
  std::vector<uint8_t> pixels;

  Picture(int64_t rows, int64_t columns)
      : height(rows), width(columns), pixels(static_cast<size_t>(3 * rows * columns)) {}

  size_t at(int64_t y, int64_t x) const { return static_cast<size_t>(3 * (y * width + x)); }
};

inline Picture read_picture(const std::string& path) {
  const std::string file = read_file(path);
  const auto* bytes = reinterpret_cast<const unsigned char*>(file.data());
  const auto fail = [&](const char* why) {
    throw std::runtime_error(path + " is not a usable PNG or JPEG image: " + why);
  };
  const auto blank = [&](int64_t height, int64_t width) {
    if (height * width > 1 << 28) fail("it has more than 2^28 pixels");
    return Picture(height, width);
  };
  if (file.compare(0, 2, "\xff\xd8") == 0) {
    const std::unique_ptr<void, int (*)(void*)> decoder(tjInitDecompress(), tjDestroy);
    int width = 0, height = 0, sampling = 0, colours = 0;
    if (tjDecompressHeader3(decoder.get(), bytes, file.size(), &width, &height, &sampling, &colours) != 0 || width < 1)
      fail(tjGetErrorStr2(decoder.get()));
    Picture picture = blank(height, width);
    if (tjDecompress2(decoder.get(), bytes, file.size(), picture.pixels.data(), width, 0, height, TJPF_RGB, 0) != 0)
      fail(tjGetErrorStr2(decoder.get()));
    return picture;
  }
  png_image png{};
  const std::unique_ptr<png_image, void (*)(png_image*)> release(&png, png_image_free);
  png.version = PNG_IMAGE_VERSION;
  if (!png_image_begin_read_from_memory(&png, bytes, file.size())) fail(png.message);
  png.format = PNG_FORMAT_RGB, png.flags |= PNG_IMAGE_FLAG_16BIT_sRGB;
  Picture picture = blank(png.height, png.width);
  if (!png_image_finish_read(&png, nullptr, picture.pixels.data(), 0, nullptr)) fail(png.message);
  return picture;
}

// Writes the two pictures side by side, with a line for each (x, y) in the first and (x, y) in the second in `lines`.
inline void write_matches(const std::string& path, const Picture& a, const Picture& b,
                          const std::vector<float>& lines) {
  Picture canvas(std::max(a.height, b.height), a.width + b.width);
  for (const auto& [part, left] : {std::pair{&a, int64_t{0}}, std::pair{&b, a.width}}) {
    for (int64_t y = 0; y < part->height; ++y)
      std::copy_n(&part->pixels[part->at(y, 0)], 3 * part->width, &canvas.pixels[canvas.at(y, left)]);
  }
  for (size_t first = 0; first < lines.size(); first += 4) {
    const double x = lines[first], y = lines[first + 1];
    const double across = lines[first + 2] + static_cast<double>(a.width) - x, down = lines[first + 3] - y;
    const double steps = std::ceil(std::max({std::abs(across), std::abs(down), 1.0}));
    for (double step = 0; step <= steps; ++step) {
      uint8_t* pixel =
          &canvas.pixels[canvas.at(std::lround(y + down * step / steps), std::lround(x + across * step / steps))];
      for (int channel = 0; channel < 3; ++channel)
        pixel[channel] = static_cast<uint8_t>((2 * pixel[channel] + (channel == 1 ? 255 : 0)) / 3);
    }
  }
  png_image png{};
  png.version = PNG_IMAGE_VERSION, png.format = PNG_FORMAT_RGB;
  png.width = static_cast<png_uint_32>(canvas.width), png.height = static_cast<png_uint_32>(canvas.height);
  if (!png_image_write_to_file(&png, path.c_str(), 0, canvas.pixels.data(), 0, nullptr))
    throw std::runtime_error("cannot write " + path + ": " + png.message);
}

}  // namespace demo
