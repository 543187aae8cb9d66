/* A stand-in libcuda.so.1 with two GPUs. It runs no kernels, keeps count, and fails on request.
 *
 * STAND_IN_VERSION, STAND_IN_CAPABILITY and STAND_IN_INIT set what the driver supports, the GPUs' architecture, and
 * what cuInit returns; STAND_IN_IMAGE is the loaded kernels' architecture, if that is another.
 * STAND_IN_KERNELS names a file with a line of each kernel's name and static shared memory.
 * A context is its GPU's number plus 16, a stream its context plus 16. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
  INVALID_VALUE = 1,
  OUT_OF_MEMORY = 2,
  INVALID_CONTEXT = 201,
  INVALID_HANDLE = 400,
  NOT_WHILE_CAPTURING = 900,
  UNKNOWN = 999
};
/* Small blocks start as zeros, so that reports and counts, which no kernel writes here, make sense. */
enum { SMALL = 1 << 16 };
enum { RELAXED = 2, PTX_VERSION = 5, BLOCKS = 4096 };

static atomic_int countdown, failure, lasting_failure, failure_was_cublas, resources, work, handles, last_gpu, captures;
static _Thread_local uint64_t capture;
static _Thread_local uintptr_t contexts[16];
static _Thread_local int depth, capture_mode;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct {
  uintptr_t start, end;
  int gpu;
} blocks[BLOCKS];

/* Makes the n-th call from now return `code`, and returns how many were still to go. */
int stand_in_fail(int n, int code) { return failure = code, atomic_exchange(&countdown, n); }
int stand_in_fail_always(int code) { return lasting_failure = code; }
int stand_in_failure_was_cublas(void) { return failure_was_cublas; }
int stand_in_thread_state(void) { return (int)contexts[depth] + 100 * depth + 10000 * capture_mode; }
int stand_in_resources(void) { return resources + handles; }
int stand_in_handles(void) { return handles; }
int stand_in_work(void) { return work; }
int stand_in_last_gpu(void) { return last_gpu; }

static int failed(void) { return lasting_failure ? lasting_failure : countdown > 0 && --countdown == 0 ? failure : 0; }

/* For the stand-in cuBLAS: whether its call fails, and what it does if not. */
int stand_in_cublas_call(int new_handles, int products) {
  if (failed()) return failure_was_cublas = 1;
  return handles += new_handles, work += products, 0;
}

static int setting(const char* name, int otherwise) { return getenv(name) ? atoi(getenv(name)) : otherwise; }

static int shared_limit(void) {
  const int capability = setting("STAND_IN_CAPABILITY", 90);
  return (capability < 70 ? 48 : capability < 80 ? 64 : capability == 90 ? 227 : 99) << 10;
}

static uintptr_t static_shared(const char* kernel) {
  FILE* file = getenv("STAND_IN_KERNELS") ? fopen(getenv("STAND_IN_KERNELS"), "r") : NULL;
  if (!file) return 0;
  char name[256];
  uintptr_t bytes = 0;
  do {
    if (fscanf(file, "%255s %zu", name, &bytes) != 2) abort();
  } while (strcmp(name, kernel) != 0);
  return fclose(file), bytes;
}

static int block_at(uintptr_t address) {
  int index = 0;
  while (index < BLOCKS &&
         !(address ? blocks[index].start <= address && address < blocks[index].end : !blocks[index].start))
    ++index;
  return index;
}

#define CALL(name, parameters, ...) \
  int name parameters {             \
    int code = failed();            \
    if (code) return code;          \
    __VA_ARGS__;                    \
    return code;                    \
  }
/* What undoes something takes effect even if it reports an error, which is that of earlier work. */
#define UNDO(name, parameters, ...) \
  int name parameters {             \
    __VA_ARGS__;                    \
    return failed();                \
  }
#define IN_CONTEXT \
  if (!contexts[depth]) return INVALID_CONTEXT

int cuGetErrorString(int code, const char** text) { return *text = "a stand-in's error", 0; }
CALL(cuDriverGetVersion, (int* version), *version = setting("STAND_IN_VERSION", 13000))
CALL(cuInit, (unsigned flags), code = setting("STAND_IN_INIT", 0))
CALL(cuDeviceGetCount, (int* count), *count = 2)
CALL(cuDeviceGet, (int* device, int ordinal), *device = ordinal)
CALL(cuDeviceGetName, (char* name, int room, int device), strncpy(name, "Stand-in", (size_t)room))
CALL(cuDeviceGetAttribute, (int* value, int which, int device),
     const int capability = setting("STAND_IN_CAPABILITY", 90);
     *value = which == 75   ? capability / 10
              : which == 76 ? capability % 10
              : which == 16 ? 132
              : which == 97 ? shared_limit()
                            : 0)
CALL(cuDevicePrimaryCtxRetain, (uintptr_t* context, int device), *context = 16 + (uintptr_t)device, ++resources)
UNDO(cuDevicePrimaryCtxRelease_v2, (int device), --resources)
CALL(cuDevicePrimaryCtxGetState, (int device, unsigned* flags, int* active), *active = 1)
CALL(cuCtxGetCurrent, (uintptr_t* context), *context = contexts[depth])
CALL(cuCtxSetCurrent, (uintptr_t context), contexts[depth] = context)
CALL(cuCtxGetDevice, (int* device), IN_CONTEXT; *device = (int)contexts[depth] - 16)
CALL(cuCtxGetId, (uintptr_t context, uint64_t* id), *id = context)
CALL(cuCtxPushCurrent_v2, (uintptr_t context), contexts[++depth] = context)
UNDO(cuCtxPopCurrent_v2, (uintptr_t* context), *context = contexts[depth--])
CALL(cuStreamCreate, (uintptr_t* stream, unsigned flags), IN_CONTEXT; *stream = contexts[depth] + 16, ++resources)
UNDO(cuStreamDestroy_v2, (uintptr_t stream), --resources)
CALL(cuStreamGetCtx, (uintptr_t stream, uintptr_t* context), *context = stream - 16)
CALL(cuStreamSynchronize, (uintptr_t stream), code = capture ? NOT_WHILE_CAPTURING : 0)
CALL(cuStreamGetId, (uintptr_t stream, uint64_t* id), IN_CONTEXT; if (capture) return NOT_WHILE_CAPTURING;
     *id = stream ? stream : contexts[depth])
CALL(cuStreamIsCapturing, (uintptr_t stream, int* status), *status = capture != 0)
CALL(cuStreamGetCaptureInfo_v2, (uintptr_t stream, int* status, uint64_t* id), *status = capture != 0;
     if (id) * id = capture)
CALL(cuStreamUpdateCaptureDependencies, (uintptr_t stream), code = capture ? 0 : INVALID_VALUE)
CALL(cuStreamBeginCapture_v2, (uintptr_t stream, int mode), capture = (uint64_t)++captures)
int cuStreamEndCapture(uintptr_t stream, uintptr_t* graph) {
  const int code = capture ? failed() : INVALID_VALUE;
  if (!code) *graph = capture, ++resources;
  return capture = 0, code;
}
CALL(cuGraphInstantiateWithFlags, (uintptr_t* runnable, uintptr_t graph), *runnable = graph, ++resources)
CALL(cuGraphLaunch, (uintptr_t runnable, uintptr_t stream), ++work)
UNDO(cuGraphDestroy, (uintptr_t graph), --resources)
UNDO(cuGraphExecDestroy, (uintptr_t runnable), --resources)

int cuThreadExchangeStreamCaptureMode(int* mode) {
  const int code = failed(), before = capture_mode;
  if (!code || *mode != RELAXED) capture_mode = *mode, *mode = before;
  return code;
}

CALL(cuMemAlloc_v2, (uintptr_t* address, size_t bytes), IN_CONTEXT;
     *address = (uintptr_t)aligned_alloc(256, (bytes + 255) / 256 * 256);
     if (bytes < SMALL) memset((void*)*address, 0, bytes); pthread_mutex_lock(&lock); const int index = block_at(0);
     blocks[index].start = *address, blocks[index].end = *address + bytes,
     blocks[index].gpu = (int)contexts[depth] - 16, ++resources;
     pthread_mutex_unlock(&lock))
UNDO(cuMemFree_v2, (uintptr_t address), pthread_mutex_lock(&lock); const int index = block_at(address);
     blocks[index].start = blocks[index].end = 0, --resources; pthread_mutex_unlock(&lock); free((void*)address))
CALL(cuPointerGetAttributes, (unsigned count, const int* which, int** answers, uintptr_t address),
     pthread_mutex_lock(&lock);
     const int index = block_at(address);
     *answers[0] = index < BLOCKS ? 2 : 0, *answers[1] = index < BLOCKS ? blocks[index].gpu : -1;
     pthread_mutex_unlock(&lock))
CALL(cuMemsetD8Async, (void* target, unsigned char byte, size_t bytes), memset(target, byte, bytes))
CALL(cuMemcpyAsync, (void* target, const void* source, size_t bytes), memcpy(target, source, bytes))
CALL(cuMemcpyHtoDAsync_v2, (void* target, const void* source, size_t bytes), memcpy(target, source, bytes))
CALL(cuMemcpyDtoHAsync_v2, (void* target, const void* source, size_t bytes), memcpy(target, source, bytes))

/* Like the real driver, a library that has had no room for a kernel refuses it for good. Images stay loaded, so the
 * leak is a second copy of a sound one, or a spoiled one that nothing uses. */
static struct Library {
  const void* image;
  int spoiled, used;
} libraries[256];
static _Thread_local struct Library* asked;

int cuLibraryLoadData(struct Library** library, const void* image) {
  const int code = failed();
  if (code) return code;
  pthread_mutex_lock(&lock);
  struct Library* next = libraries;
  for (; next->image; ++next) resources += next->image == image && !next->spoiled;
  next->image = image, *library = next;
  return pthread_mutex_unlock(&lock);
}
UNDO(cuLibraryUnload, (struct Library * library), if (library->used) abort(); resources -= library->spoiled)

static int kernel_failed(void) {
  const int code = asked->spoiled ? UNKNOWN : failed();
  if (code == OUT_OF_MEMORY) asked->spoiled = 1, resources += !asked->used;
  return code;
}

/* A function is its static shared memory times 256, plus the context that it belongs to. */
int cuLibraryGetKernel(uintptr_t* kernel, struct Library* library, const char* name) {
  return asked = library, *kernel = static_shared(name) * 256, kernel_failed();
}
int cuKernelGetFunction(uintptr_t* function, uintptr_t kernel) {
  IN_CONTEXT;
  return *function = kernel + contexts[depth], kernel_failed();
}
int cuFuncGetAttribute(int* value, int which, uintptr_t function) {
  if (which == PTX_VERSION) return *value = setting("STAND_IN_IMAGE", setting("STAND_IN_CAPABILITY", 90)), failed();
  return *value = (int)(function / 256), kernel_failed();
}
int cuFuncSetAttribute(void) {
  const int code = kernel_failed();
  return asked->used |= !code, code;
}

struct Launch {
  unsigned x, y, z, threads, unused[2], shared;
  uintptr_t stream;
};
CALL(cuLaunchKernelEx, (const struct Launch* l, uintptr_t function),
     if (function % 256 != contexts[depth] || (l->stream && l->stream != contexts[depth] + 16)) return INVALID_HANDLE;
     if (!l->x || !l->y || !l->z || l->threads > 1024 ||
         function / 256 + l->shared > (unsigned)shared_limit()) return INVALID_VALUE;
     ++work, last_gpu = (int)contexts[depth] - 16)
