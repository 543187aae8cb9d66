/* A stand-in cuBLAS and cuBLASLt, of release 13.MINOR. Its failures and counts are the stand-in driver's. */
__attribute__((weak)) int stand_in_cublas_call(int new_handles, int products);

int cublasGetProperty(int part, int* value) { return *value = part == 0 ? 13 : part == 1 ? MINOR : 0, 0; }
int cublasLtGetProperty(int part, int* value) { return *value = part == 0 ? 13 : part == 1 ? MINOR : 0, 0; }
int cublasCreate_v2(void** handle) { return *handle = handle, stand_in_cublas_call(1, 0); }
int cublasSetStream_v2(void) { return stand_in_cublas_call(0, 0); }
int cublasSetWorkspace_v2(void) { return stand_in_cublas_call(0, 0); }
int cublasGemmStridedBatchedEx(void) { return stand_in_cublas_call(0, 1); }
