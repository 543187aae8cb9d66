// Image files, through libpng and libjpeg-turbo. A picture is uint8 [H, W, 3], in RGB order.
#pragma once

#include <ATen/ATen.h>
#include <png.h>
#include <turbojpeg.h>

#include "common/demo.hpp"

namespace aliked {

inline at::Tensor read_picture(const std::string& path) {
  const std::string file = demo::read_file(path);
  const auto* bytes = reinterpret_cast<const unsigned char*>(file.data());
  const auto fail = [&](const char* why) {
    throw std::runtime_error(path + " is not a usable PNG or JPEG image: " + why);
  };
  const auto blank = [&](int64_t height, int64_t width) {
    if (height * width > 1 << 28) fail("it has more than 2^28 pixels");
    return at::zeros({height, width, 3}, at::kByte);
  };
  if (file.compare(0, 2, "\xff\xd8") == 0) {
    const std::unique_ptr<void, int (*)(void*)> decoder(tjInitDecompress(), tjDestroy);
    int width = 0, height = 0, sampling = 0, colours = 0;
    if (tjDecompressHeader3(decoder.get(), bytes, file.size(), &width, &height, &sampling, &colours) != 0 || width < 1)
      fail(tjGetErrorStr2(decoder.get()));
    const at::Tensor picture = blank(height, width);
    if (tjDecompress2(decoder.get(), bytes, file.size(), picture.data_ptr<uint8_t>(), width, 0, height, TJPF_RGB, 0) !=
        0)
      fail(tjGetErrorStr2(decoder.get()));
    return picture;
  }
  png_image png{};
  const std::unique_ptr<png_image, void (*)(png_image*)> release(&png, png_image_free);
  png.version = PNG_IMAGE_VERSION;
  if (!png_image_begin_read_from_memory(&png, bytes, file.size())) fail(png.message);
  png.format = PNG_FORMAT_RGB, png.flags |= PNG_IMAGE_FLAG_16BIT_sRGB;
  const at::Tensor picture = blank(png.height, png.width);
  if (!png_image_finish_read(&png, nullptr, picture.data_ptr(), 0, nullptr)) fail(png.message);
  return picture;
}

// Writes the two pictures side by side, with a line from each row of `from` to that of `to`.
inline void write_matches(const std::string& path, const at::Tensor& a, const at::Tensor& b, const at::Tensor& from,
                          const at::Tensor& to) {
  const int64_t height = std::max(a.size(0), b.size(0)), width = a.size(1) + b.size(1);
  at::Tensor canvas = at::zeros({height, width, 3}, at::kByte);
  canvas.narrow(0, 0, a.size(0)).narrow(1, 0, a.size(1)).copy_(a);
  canvas.narrow(0, 0, b.size(0)).narrow(1, a.size(1), b.size(1)).copy_(b);
  const at::Tensor ends = to + at::tensor({float(a.size(1)), 0.0f});
  const at::Tensor dots =
      at::lerp(from, ends, at::linspace(0, 1, height + width).view({-1, 1, 1})).round().to(at::kLong);
  canvas.index_put_({dots.select(2, 1), dots.select(2, 0)}, at::tensor({0, 255, 0}).to(at::kByte));
  png_image png{};
  png.version = PNG_IMAGE_VERSION, png.format = PNG_FORMAT_RGB;
  png.width = static_cast<png_uint_32>(width), png.height = static_cast<png_uint_32>(height);
  if (!png_image_write_to_file(&png, path.c_str(), 0, canvas.data_ptr(), 0, nullptr))
    throw std::runtime_error("cannot write " + path + ": " + png.message);
}

}  // namespace aliked
