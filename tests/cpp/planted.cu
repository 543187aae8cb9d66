// One fault for each compute-sanitizer tool, which the GPU suite expects that tool to find: `planted TOOL`.
#include <cstring>

__global__ void overrun(int* values) { values[threadIdx.x + 1] = 1; }

__global__ void read_unwritten(int* values) { values[threadIdx.x] += 1; }

__global__ void race(int* values) {
  __shared__ int shared[64];
  shared[threadIdx.x] = threadIdx.x;
  values[threadIdx.x] = shared[63 - threadIdx.x];
}

__global__ void outside_the_mask(int* values) {
  __syncwarp(0xffff);
  values[threadIdx.x] = 1;
}

int main(int argc, char** argv) {
  int* values;
  if (argc != 2 || cudaMalloc(&values, 64 * sizeof(int)) != cudaSuccess) return 2;
  if (std::strcmp(argv[1], "memcheck") == 0) overrun<<<1, 64>>>(values);
  if (std::strcmp(argv[1], "initcheck") == 0) read_unwritten<<<1, 64>>>(values);
  if (std::strcmp(argv[1], "racecheck") == 0) race<<<1, 64>>>(values);
  if (std::strcmp(argv[1], "synccheck") == 0) outside_the_mask<<<1, 32>>>(values);
  cudaDeviceSynchronize();
}
