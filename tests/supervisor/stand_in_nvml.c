// Enough of libnvidia-ml for the real Python bindings: two GPUs, whose states are in files.
// NVML_STATE names the second's, and NVML_ON_FIRST the first's: the bytes in use, then the pids.
#include <stdio.h>
#include <stdlib.h>

typedef struct { unsigned long long total, free, used; } Memory;
typedef struct { unsigned pid; unsigned long long used; unsigned gpu_instance, compute_instance; } User;
enum { SUCCESS = 0, NOT_SUPPORTED = 3, INSUFFICIENT_SIZE = 7 };

static unsigned read_state(long device, unsigned long long *used, unsigned *pids) {
  unsigned count = 0;
  const char *path = getenv(device == 2 ? "NVML_STATE" : "NVML_ON_FIRST");
  FILE *file = path ? fopen(path, "r") : NULL;
  *used = 0;
  if (!file) return 0;
  if (fscanf(file, "%llu", used) == 1)
    while (count < 16 && fscanf(file, "%u", &pids[count]) == 1) count++;
  fclose(file);
  return count;
}

int nvmlInitWithFlags(unsigned flags) { return SUCCESS; }
int nvmlShutdown(void) { return SUCCESS; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 2; return SUCCESS; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *device) { *device = index + 1; return SUCCESS; }
int nvmlDeviceGetMinorNumber(long device, unsigned *minor) { *minor = device - 1; return SUCCESS; }
int nvmlDeviceGetUUID(long device, char *uuid, unsigned size) {
  snprintf(uuid, size, "GPU-stand-in-%ld", device - 1);
  return SUCCESS;
}

int nvmlDeviceGetMemoryInfo(long device, Memory *memory) {
  unsigned pids[16];
  read_state(device, &memory->used, pids);
  // Each reading leaves a mark, so that a test can wait for one.
  FILE *marks = fopen(getenv("NVML_READINGS"), "a");
  if (device == 2) fprintf(marks, "%llu\n", memory->used);
  fclose(marks);
  return getenv("NVML_NO_FIGURE") ? NOT_SUPPORTED : SUCCESS;
}

int nvmlDeviceGetMigMode(long device, unsigned *current, unsigned *pending) {
  *current = *pending = 1;
  return getenv("NVML_MIG") ? SUCCESS : NOT_SUPPORTED;
}

int nvmlDeviceGetComputeRunningProcesses_v3(long device, unsigned *room, User *users) {
  unsigned long long used;
  unsigned pids[16], count = read_state(device, &used, pids), given = *room;
  *room = count;
  if (count > given) return INSUFFICIENT_SIZE;
  for (unsigned i = 0; i < count; i++) users[i] = (User){pids[i], used, 0, 0};
  return SUCCESS;
}
