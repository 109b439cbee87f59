// The calls of NVIDIA's driver that IREE and pyqpipe make, for two GPUs. Work is done when it is queued.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "threads.h"

enum { INVALID_VALUE = 1, INVALID_CONTEXT = 201, INVALID_PTX = 218, NOT_FOUND = 500, NOT_SUPPORTED = 801 };
enum { GPUS = 2, MOST_BLOCKS = 4096, WRITE_COMBINED = 4, SHARED_MEMORY = 48 << 10 };

// What tests read. An allocation from a pool counts too, unless the pool has been told to keep its memory.
long mock_violations, mock_allocations, mock_live_bytes, mock_launches, mock_write_combined_bytes;
// What tests set: the next launch faults. With 1 the very next call tells, and with 2 only the next wait.
long mock_fault;

static pthread_mutex_t lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static _Atomic int failure, unseen_failure;  // a fault stays with the process
static _Atomic int primary[GPUS];            // the references to each context, which is the address of its count
static __thread _Atomic int *contexts[16];
static __thread int depth;
static struct Block { uint64_t start, size; int flags; uint64_t *pool; } blocks[MOST_BLOCKS];
static int block_count;

static int violation(int error, const char *call, const char *why) {
  fprintf(stderr, "mock CUDA: %s %s\n", call, why);
  return __atomic_add_fetch(&mock_violations, 1, __ATOMIC_RELAXED), error;
}

#define REQUIRE(holds, error, why) if (!(holds)) return violation(error, __func__, why)
#define IN_CONTEXT() REQUIRE(contexts[depth] && *contexts[depth], INVALID_CONTEXT, "needs a current context")
#define WORKING() IN_CONTEXT(); if (failure) return failure

// Devices and contexts

int cuInit(unsigned flags) { return 0; }
int cuDriverGetVersion(int *version) { return *version = 12090, 0; }
int cuDeviceGetCount(int *count) { return *count = GPUS, 0; }
int cuDeviceGet(int *device, int number) { return *device = number, 0; }
int cuDeviceGetName(char *name, int size, int device) { return snprintf(name, size, "Mock GPU %d", device), 0; }
int cuDeviceGetUuid(char *uuid, int device) { return memset(uuid, device + 1, 16), 0; }
int cuDeviceComputeCapability(int *major, int *minor, int device) { return *major = 8, *minor = 0, 0; }
int cuGetErrorString(int error, const char **text) { return *text = "see the mock's own message", 0; }

int cuGetErrorName(int error, const char **name) {
  *name = error == ILLEGAL_ADDRESS ? "CUDA_ERROR_ILLEGAL_ADDRESS" : "CUDA_ERROR_UNKNOWN";
  return 0;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
  enum { BLOCK_X = 2, BLOCK_Y = 3, BLOCK_Z = 4, MAJOR = 75, MINOR = 76, MOST_SHARED_MEMORY = 97 };
  switch (attribute) {
    case BLOCK_X: case BLOCK_Y: return *value = 1024, 0;
    case BLOCK_Z: return *value = 64, 0;
    case MAJOR: return *value = 8, 0;
    case MINOR: return *value = 0, 0;
    case MOST_SHARED_MEMORY: return *value = 163 << 10, 0;
    default: return *value = 1, 0;  // it has every feature
  }
}

int cuDevicePrimaryCtxRetain(void **context, int device) {
  primary[device]++;
  return *context = (void *)(primary + device), 0;
}

int cuDevicePrimaryCtxRelease(int device) { return primary[device]-- > 0 ? 0 : INVALID_CONTEXT; }
int cuCtxSetCurrent(void *context) { return contexts[depth] = context, 0; }
int cuCtxGetCurrent(void **context) { return *context = (void *)contexts[depth], 0; }
int cuCtxGetDevice(int *device) { IN_CONTEXT(); return *device = contexts[depth] - primary, 0; }
int cuCtxPushCurrent_v2(void *context) { return contexts[++depth] = context, 0; }

int cuCtxPopCurrent_v2(void **context) {
  REQUIRE(depth, INVALID_CONTEXT, "has nothing to pop");
  return *context = (void *)contexts[depth--], 0;
}

// Streams and events

static int create(void **handle) { return *handle = malloc(1), 0; }
static int destroy(void *handle) { return free(handle), 0; }
static int wait_for_work(void) { return failure = failure ?: unseen_failure; }

int cuStreamCreate(void **stream, unsigned flags) { WORKING(); return create(stream); }
int cuStreamDestroy(void *stream) { IN_CONTEXT(); return destroy(stream); }
int cuStreamWaitEvent(void *stream, void *event, unsigned flags) { WORKING(); return 0; }
int cuStreamSynchronize(void *stream) { IN_CONTEXT(); return wait_for_work(); }
int cuCtxSynchronize(void) { IN_CONTEXT(); return wait_for_work(); }
int cuEventCreate(void **event, unsigned flags) { WORKING(); return create(event); }
int cuEventDestroy(void *event) { IN_CONTEXT(); return destroy(event); }
int cuEventRecord(void *event, void *stream) { WORKING(); return 0; }
int cuEventSynchronize(void *event) { IN_CONTEXT(); return wait_for_work(); }
int cuEventQuery(void *event) { IN_CONTEXT(); return wait_for_work(); }

// Memory

static struct Block *block_at(uint64_t address, size_t size) {
  static __thread struct Block *last = blocks;
  if (address >= last->start && address + size <= last->start + last->size) return last;
  for (struct Block *each = blocks; each < blocks + block_count; each++)
    if (address >= each->start && address + size <= each->start + each->size) return last = each;
  return NULL;
}

int mock_is_allocated(uint64_t address, size_t size) { return block_at(address, size) != NULL; }

static int remember(uint64_t start, size_t size, int flags) {
  pthread_mutex_lock(&lock);
  int at = 0;
  while (at < block_count && blocks[at].size) at++;
  if (at == MOST_BLOCKS) abort();
  blocks[at] = (struct Block){start, size, flags};
  block_count += at == block_count, mock_allocations++, mock_live_bytes += size;
  return pthread_mutex_unlock(&lock);
}

static int forget(uint64_t start) {
  pthread_mutex_lock(&lock);
  struct Block *block = block_at(start, 1);
  int is_known = block && block->start == start;
  if (is_known) mock_live_bytes -= block->size, *block = (struct Block){0};
  pthread_mutex_unlock(&lock);
  REQUIRE(is_known, INVALID_VALUE, "was given no allocation");
  return 0;
}

static int allocate(uint64_t *address, size_t size, int flags) {
  REQUIRE(size, INVALID_VALUE, "was asked for 0 bytes");
  *address = (uint64_t)memset(aligned_alloc(256, (size + 255) / 256 * 256), 0xff, size);
  return remember(*address, size, flags);
}

static int release(uint64_t address) { return forget(address) ?: destroy((void *)address); }

int cuMemAlloc(uint64_t *address, size_t size) { WORKING(); return allocate(address, size, 0); }
int cuMemAllocManaged(uint64_t *address, size_t size, unsigned flags) { return cuMemAlloc(address, size); }
int cuMemHostAlloc(uint64_t *address, size_t size, unsigned flags) { WORKING(); return allocate(address, size, flags); }
int cuMemFree(uint64_t address) { IN_CONTEXT(); return release(address); }
int cuMemFreeHost(uint64_t address) { IN_CONTEXT(); return release(address); }
int cuMemFreeAsync(uint64_t address, void *stream) { IN_CONTEXT(); return release(address); }
int cuMemHostRegister(uint64_t address, size_t size, unsigned flags) { WORKING(); return remember(address, size, 0); }
int cuMemHostUnregister(uint64_t address) { IN_CONTEXT(); return forget(address); }
int cuMemHostGetDevicePointer(uint64_t *address, uint64_t host, unsigned flags) { WORKING(); return *address = host, 0; }
int cuMemPrefetchAsync(uint64_t address, size_t size, int device, void *stream) { WORKING(); return 0; }
int cuMemPoolCreate(void **pool, void *properties) { WORKING(); return *pool = calloc(1, 8), 0; }  // its threshold
int cuMemPoolDestroy(void *pool) { IN_CONTEXT(); return destroy(pool); }
int cuMemPoolGetAttribute(void *pool, int attribute, uint64_t *value) { return *value = 0, 0; }
int cuMemPoolTrimTo(void *pool, size_t size) { return 0; }

int cuMemPoolSetAttribute(uint64_t *pool, int attribute, uint64_t *value) {
  REQUIRE(attribute == 4, NOT_SUPPORTED, "is mocked only for the release threshold");
  return *pool = *value, 0;
}

int cuMemAllocFromPoolAsync(uint64_t *address, size_t size, uint64_t *pool, void *stream) {
  int error = cuMemAlloc(address, size);
  if (!error) block_at(*address, 1)->pool = pool, mock_allocations -= size <= *pool;
  return error;
}

int cuPointerGetAttribute(void **value, int attribute, uint64_t address) {
  REQUIRE(attribute == 17 && block_at(address, 1), INVALID_VALUE, "is mocked only for the pool of an allocation");
  return *value = block_at(address, 1)->pool, 0;
}

int cuMemcpyHtoDAsync(uint64_t target, const void *source, size_t size, void *stream) {
  WORKING();
  struct Block *block = block_at(target, size);
  REQUIRE(block, INVALID_VALUE, "writes outside every allocation");
  if (block->flags & WRITE_COMBINED) mock_write_combined_bytes += size;  // which only the host can want to read
  return memmove((void *)target, source, size), 0;
}

int cuMemcpyAsync(uint64_t target, uint64_t source, size_t size, void *stream) {
  REQUIRE(block_at(source, size), INVALID_VALUE, "reads outside every allocation");
  return cuMemcpyHtoDAsync(target, (void *)source, size, stream);
}

static int fill(uint64_t target, uint32_t value, size_t count, size_t size) {
  WORKING();
  REQUIRE(target % size == 0 && block_at(target, count * size), INVALID_VALUE, "is misaligned or out of bounds");
  for (size_t at = 0; at < count; at++) memcpy((char *)target + at * size, &value, size);
  return 0;
}

int cuMemsetD8Async(uint64_t target, uint8_t value, size_t count, void *stream) { return fill(target, value, count, 1); }
int cuMemsetD16Async(uint64_t target, uint16_t value, size_t count, void *stream) { return fill(target, value, count, 2); }
int cuMemsetD32Async(uint64_t target, uint32_t value, size_t count, void *stream) { return fill(target, value, count, 4); }

// Kernels

typedef struct { Kernel *kernel; size_t most_shared; } Function;

int cuModuleLoadDataEx(void **module, const char *ptx, unsigned count, void *options, void *values) {
  WORKING();
  uint64_t hash = 0;
  for (const char *each = ptx; *each; each++) hash = (hash ^ *each) * 0x100000001b3;
  char path[4096];
  snprintf(path, sizeof path, "%s/%016lx.so", getenv("MOCK_CUDA_FOLDER"), hash);
  if (!(*module = dlopen(path, RTLD_NOW))) {
    char command[128];
    snprintf(command, sizeof command, "\"$MOCK_CUDA_PYTHON\" -I \"$MOCK_CUDA_TRANSLATOR\" \"$MOCK_CUDA_FOLDER\"/%016lx.so", hash);
    FILE *translator = popen(command, "w");
    fputs(ptx, translator), pclose(translator);
    *module = dlopen(path, RTLD_NOW);
  }
  REQUIRE(*module, INVALID_PTX, "cannot translate the PTX");
  return 0;
}

int cuModuleUnload(void *module) { IN_CONTEXT(); return 0; }

int cuModuleGetFunction(Function **function, void *module, const char *name) {
  char symbol[1024];
  snprintf(symbol, sizeof symbol, "kernel_%s", name);
  *function = malloc(sizeof **function);
  **function = (Function){dlsym(module, symbol), SHARED_MEMORY};
  REQUIRE((*function)->kernel, NOT_FOUND, "was given an unknown name");
  return 0;
}

int cuFuncSetAttribute(Function *function, int attribute, int value) { return function->most_shared = value, 0; }

int cuLaunchKernel(Function *function, uint32_t x, uint32_t y, uint32_t z, uint32_t width, uint32_t height,
                   uint32_t layers, uint32_t shared, void *stream, void **parameters, void **more) {
  WORKING();
  Kernel *kernel = function->kernel;
  uint32_t grid[] = {x, y, z}, block[] = {width, height, layers}, threads = width * height * layers;
  REQUIRE(x && y && z, INVALID_VALUE, "was given an empty grid");
  REQUIRE(x <= INT32_MAX && y <= 65535 && z <= 65535, INVALID_VALUE, "was given too large a grid");
  REQUIRE(threads && threads <= kernel->most_threads && layers <= 64, INVALID_VALUE, "was given a bad block");
  REQUIRE(shared <= function->most_shared, INVALID_VALUE, "was given too much shared memory");
  mock_launches++;
  if (mock_fault == 1) failure = ILLEGAL_ADDRESS;
  if (!unseen_failure) unseen_failure = mock_fault ? ILLEGAL_ADDRESS : mock_run(kernel, grid, block, kernel->shared_size + shared, parameters);
  return 0;
}

static int unsupported(void) { return violation(NOT_SUPPORTED, "a call", "is not mocked"); }

int cuGetProcAddress(const char *name, void **address, int version, uint64_t flags) {
  return *address = dlsym(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), name) ?: unsupported, 0;
}
