// Writes a grey picture as an uncompressed PNG, so that an example needs no image library.
#pragma once

#include "demo.hpp"

namespace demo {

// `pixels` is row-major, and a row has under 65,535 of them.
inline void write_grey_png(const std::filesystem::path& path, const std::vector<uint8_t>& pixels, size_t width) {
  const auto big_endian = [](size_t v) { return std::string{char(v >> 24), char(v >> 16), char(v >> 8), char(v)}; };
  const auto chunk = [&](const std::string& tagged) {
    uint32_t crc = ~0u;
    for (const char byte : tagged) {
      crc ^= static_cast<uint8_t>(byte);
      for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (crc & 1 ? 0xedb88320u : 0);
    }
    return big_endian(tagged.size() - 4) + tagged + big_endian(~crc);
  };
  // A zlib stream with one stored block for each row.
  std::string stream = "\x78\x01";
  uint32_t sum = 1, sum_of_sums = 0;
  for (size_t first = 0; first < pixels.size(); first += width) {
    const std::string row = '\0' + std::string(&pixels[first], &pixels[first] + width);
    const size_t size = row.size();
    stream +=
        std::string{char(first + width == pixels.size()), char(size), char(size >> 8), char(~size), char(~size >> 8)} +
        row;
    for (const char byte : row)
      sum = (sum + static_cast<uint8_t>(byte)) % 65521, sum_of_sums = (sum_of_sums + sum) % 65521;
  }
  const std::string header = big_endian(width) + big_endian(pixels.size() / width) + std::string{8, 0, 0, 0, 0};
  write_file(path, "\x89PNG\r\n\x1a\n" + chunk("IHDR" + header) +
                       chunk("IDAT" + stream + big_endian(sum_of_sums << 16 | sum)) + chunk("IEND"));
}

}  // namespace demo
