// Runs a grid: one block at a time, and in it one warp at a time from barrier to barrier.
#include "threads.h"

#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static __thread jmp_buf trapped;

void mock_trap(int error, const char *why) {
  fprintf(stderr, "mock CUDA: a kernel %s\n", why);
  longjmp(trapped, error);
}

void *mock_global(uint64_t address, size_t size) {
  if (address % size) mock_trap(MISALIGNED_ADDRESS, "made a misaligned access");
  if (!mock_is_allocated(address, size)) mock_trap(ILLEGAL_ADDRESS, "reached outside every allocation");
  return (void *)address;
}

void *mock_shared(Thread *thread, uint64_t offset, size_t size) {
  if (offset % size) mock_trap(MISALIGNED_ADDRESS, "made a misaligned access to shared memory");
  if (offset >= thread->shared_size || offset + size > thread->shared_size)
    mock_trap(ILLEGAL_ADDRESS, "reached outside its shared memory");
  return thread->shared + offset;
}

static int32_t byte_of(uint32_t word, int at, char kind) {
  return kind == 'u' ? (uint8_t)(word >> 8 * at) : (int8_t)(word >> 8 * at);
}

static float half_of(uint32_t word, int at) { return PUN(uint16_t, _Float16, word >> 16 * at); }

// The types are 's' and 'u' for bytes, 'f' for float16 and 't' for TF32. Each lane has shown its words of the rows, and
// then those of the columns, in the layouts of the PTX manual's fragments.
void mock_mma(Thread *thread, char rows, char columns, int bands, int words, uint32_t *sums) {
  int group = thread->lane / 4, place = thread->lane % 4;
  for (int result = 0; result < 2 * bands; result++) {
    int32_t whole = sums[result];
    double real = PUN(uint32_t, float, sums[result]);
    for (int word = 0; word < words; word++)
      for (int lane = 0; lane < 4; lane++) {
        uint32_t a = SHOWN(thread)[4 * group + lane][word * bands + result / 2];
        uint32_t b = SHOWN(thread)[4 * (2 * place + result % 2) + lane][bands * words + word];
        if (rows == 't')
          real += (double)PUN(uint32_t, float, a & ~0x1fffu) * PUN(uint32_t, float, b & ~0x1fffu);
        else if (rows == 'f')
          real += (double)half_of(a, 0) * half_of(b, 0) + (double)half_of(a, 1) * half_of(b, 1);
        else
          for (int at = 0; at < 4; at++) whole += byte_of(a, at, rows) * byte_of(b, at, columns);
      }
    sums[result] = rows == 't' || rows == 'f' ? PUN(float, uint32_t, real) : (uint32_t)whole;
  }
}

static void run_block(Kernel *kernel, Thread *threads, int count) {
  char states[count];
  memset(states, AT_BARRIER, count);
  while (memchr(states, AT_BARRIER, count))
    for (int first = 0; first < count; first += 32) {
      int lanes = count - first < 32 ? count - first : 32, together;
      do {
        together = 0;
        for (int at = first; at < first + lanes; at++)
          if (states[at] != DONE) together += (states[at] = kernel->run(threads + at)) == IN_WARP;
        if (together && together != 32) mock_trap(ILLEGAL_INSTRUCTION, "reached a warp's instruction with part of one");
      } while (together);
    }
}

int mock_run(Kernel *kernel, const uint32_t *grid, const uint32_t *block, size_t shared_size, void **parameters) {
  int count = block[0] * block[1] * block[2];
  Thread *threads = calloc(count, sizeof *threads);
  uint64_t *registers = calloc(count * kernel->registers + 1, sizeof *registers);
  uint32_t(*shown)[2][32][8] = calloc(count / 32 + 1, sizeof *shown);
  char *shared = malloc(shared_size + 1), *local = malloc(count * kernel->local_size + 1);
  int error = setjmp(trapped);
  for (uint64_t number = 0; !error && number < (uint64_t)grid[0] * grid[1] * grid[2]; number++) {
    memset(shared, 0xff, shared_size);
    for (int at = 0; at < count; at++)
      threads[at] = (Thread){
          .registers = registers + at * kernel->registers,
          .parameters = parameters,
          .shared = shared,
          .local = local + at * kernel->local_size,
          .shared_size = shared_size,
          .tid = {at % block[0], at / block[0] % block[1], at / block[0] / block[1]},
          .ntid = {block[0], block[1], block[2]},
          .ctaid = {number % grid[0], number / grid[0] % grid[1], number / grid[0] / grid[1]},
          .nctaid = {grid[0], grid[1], grid[2]},
          .lane = at % 32,
          .shown = shown[at / 32],
      };
    run_block(kernel, threads, count);
  }
  free(threads), free(registers), free(shown), free(shared), free(local);
  return error;
}
