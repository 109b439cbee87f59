// What a translated kernel needs. A thread is a function that returns whenever it must wait for others.
#include <stddef.h>
#include <stdint.h>

enum { DONE, AT_BARRIER, IN_WARP };
enum { ILLEGAL_ADDRESS = 700, ILLEGAL_INSTRUCTION = 715, MISALIGNED_ADDRESS = 716 };

typedef struct Thread {
  void *resume;
  uint64_t *registers;
  void **parameters;
  char *shared, *local;
  size_t shared_size;
  uint32_t tid[3], ntid[3], ctaid[3], nctaid[3], lane;
  // What the lanes show each other. Two copies take turns, since one lane may be a step ahead of the rest.
  uint32_t (*shown)[32][8];
  int turn;
} Thread;

typedef struct {
  int (*run)(Thread *);
  size_t registers, local_size, shared_size;
  uint32_t most_threads;
} Kernel;

#define SHOWN(t) ((t)->shown[(t)->turn])
#define PUN(from, to, x) (((union { from a; to b; }){.a = (x)}).b)

_Noreturn void mock_trap(int error, const char *why);
void *mock_global(uint64_t address, size_t size);
void *mock_shared(Thread *thread, uint64_t offset, size_t size);
void mock_mma(Thread *thread, char rows, char columns, int bands, int words, uint32_t *sums);
int mock_run(Kernel *kernel, const uint32_t *grid, const uint32_t *block, size_t shared, void **parameters);
int mock_is_allocated(uint64_t address, size_t size);
