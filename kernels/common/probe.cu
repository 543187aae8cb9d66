// A kernel that is loaded but never launched: its attributes tell which of the embedded images the driver took.
#include "elements.cuh"

TENON_KERNEL(probe, Divisor) {}
