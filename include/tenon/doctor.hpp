// The doctor in C++17. Link Tenon::doctor, and call it once the program has loaded its other libraries.
#pragma once

#include <tenon/doctor.h>

#include <tenon/error.hpp>

namespace tenon {

// The doctor's report, and how many problems it found.
struct Diagnosis {
  std::string report;
  int32_t problems = 0;
};

// `flags` are TENON_DOCTOR_* bits.
inline Diagnosis doctor(uint64_t flags = 0) {
  Diagnosis diagnosis;
  auto args = detail::sized<tenon_doctor_args>();
  args.receive = [](void* text, const char* report) {
    try {
      *static_cast<std::string*>(text) = report;
    } catch (const std::bad_alloc&) {  // nothing may unwind into the library
    }
  };
  args.context = &diagnosis.report, args.flags = flags;
  call(tenon_doctor_report, &args, &diagnosis.problems);
  return diagnosis;
}

}  // namespace tenon
